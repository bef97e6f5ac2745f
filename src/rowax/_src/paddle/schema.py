"""The subset of Paddle's protobuf messages that rowax uses, and Paddle's dtype codes."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

DTYPES = {
    **dict(enumerate(["bool", "int16", "int32", "int64", "float16", "float32", "float64"])),
    **dict(enumerate(["uint8", "int8", "bfloat16", "complex64", "complex128"], 20)),
    **dict(enumerate(["float8_e4m3fn", "float8_e5m2"], 32)),
    **dict(enumerate(["uint16", "uint32", "uint64"], 36)),
}

# Each field is "type name number"; [] marks a repeated one.
_MESSAGES = {
    "TensorDesc": "int32 dtype 1, int64[] dims 2",
    "LoDTensorDesc": "TensorDesc tensor 1, int32 lod_level 2",
    "VarType": "int32 kind 1, TensorDesc selected_rows 2, LoDTensorDesc lod_tensor 3",
    "VarDesc": "bytes name 1, VarType type 2, bool persistable 3",
    "OpVar": "bytes[] names 2",
    "OpAttr": "bytes name 1, int32 integer 3",
    "OpDesc": "OpVar[] inputs 1, OpVar[] outputs 2, bytes type 3, OpAttr[] attrs 4",
    "BlockDesc": "VarDesc[] vars 3, OpDesc[] ops 4",
    "ProgramDesc": "BlockDesc[] blocks 1",
    "Slot": "string name 1, string type 2, bool is_dense 3, bool is_used 4, int32[] shape 5",
    "MultiSlotDesc": "Slot[] slots 1, string uid_slot 2",
    "DataFeedDesc": "string name 1, int32 batch_size 2, MultiSlotDesc multi_slot_desc 3, "
    "string pipe_command 4, int32 thread_num 5, string rank_offset 6, int32 pv_batch_size 7, "
    "int32 input_type 8, string so_parser_name 9",
}


def _build_pool() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(name="paddle.proto", syntax="proto2")
    for message_name, fields in _MESSAGES.items():
        descriptor = file.message_type.add(name=message_name)
        for declaration, name, number in map(str.split, fields.split(",")):
            type_name = declaration.removesuffix("[]")
            label = "LABEL_OPTIONAL" if type_name == declaration else "LABEL_REPEATED"
            type_fields = (
                {"type_name": type_name}
                if type_name in _MESSAGES
                else {"type": f"TYPE_{type_name.upper()}"}
            )
            descriptor.field.add(name=name, number=int(number), label=label, **type_fields)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _build_pool()


def make_message(type_name: str, /, **fields: Any) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(type_name))(**fields)
