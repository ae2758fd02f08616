"""The protocol's messages, with the field numbers of Triton's, as far as we read or write them.

They are built at import, in a pool of their own. Generated code would tie us to one release of
protobuf, and would collide with tritonclient's in a program that imports both.
"""

from typing import Any

from google.protobuf import message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool

# Each field is `name:type`, numbered from 1 unless `=number` moves the count. `*` repeats it.
# On the wire a map is a repeated pair, and an enum is an integer.
_MESSAGES = {
    "Empty": "",
    "Flag": "value:bool",
    "ModelRequest": "name:string version:string",
    "ServerMetadata": "name:string version:string extensions:string*",
    "TensorMetadata": "name:string datatype:string shape:int64*",
    "ModelMetadata": "name:string versions:string* platform:string "
    "inputs:TensorMetadata* outputs:TensorMetadata*",
    "Parameter": "bool:bool int64:int64 string:string double:double uint64:uint64",
    "NamedParameter": "key:string value:Parameter",
    "Contents": "bool:bool* int:int32* int64:int64* uint:uint32* uint64:uint64* "
    "fp32:float* fp64:double* bytes:bytes*",
    "Tensor": "name:string datatype:string shape:int64* parameters:NamedParameter* "
    "contents:Contents",
    "RequestedOutput": "name:string parameters:NamedParameter*",
    "InferRequest": "model_name:string model_version:string id:string parameters:NamedParameter* "
    "inputs:Tensor* outputs:RequestedOutput* raw_input_contents:bytes*",
    "InferResponse": "model_name:string model_version:string id:string outputs:Tensor*=5 "
    "raw_output_contents:bytes*",
    "StreamResponse": "error_message:string infer_response:InferResponse",
    "InputConfig": "name:string data_type:int32 dims:int64*=4",
    "OutputConfig": "name:string data_type:int32 dims:int64*",
    "Config": "name:string platform:string max_batch_size:int32=4 input:InputConfig* "
    "output:OutputConfig* dynamic_batching:Empty=11 backend:string=17",
    "ConfigResponse": "config:Config",
    "Duration": "count:uint64 ns:uint64",
    "InferStatistics": "success:Duration fail:Duration queue:Duration compute_input:Duration "
    "compute_infer:Duration compute_output:Duration cache_hit:Duration cache_miss:Duration",
    "BatchStatistics": "batch_size:uint64 compute_input:Duration compute_infer:Duration "
    "compute_output:Duration",
    "ModelStatistics": "name:string version:string last_inference:uint64 inference_count:uint64 "
    "execution_count:uint64 inference_stats:InferStatistics batch_stats:BatchStatistics*",
    "StatisticsResponse": "model_stats:ModelStatistics*",
    "IndexRequest": "ready:bool=2",
    "IndexEntry": "name:string version:string state:string reason:string",
    "IndexResponse": "models:IndexEntry*",
    "LoadParameter": "bool:bool int64:int64 string:string bytes:bytes",
    "NamedLoadParameter": "key:string value:LoadParameter",
    "LoadRequest": "model_name:string=2 parameters:NamedLoadParameter*",
}

# All the fields of these messages form one `oneof`.
_UNIONS = ("Parameter", "LoadParameter")

# Triton's enum DataType.
CONFIG_TYPES = {
    "TYPE_BOOL": 1,
    "TYPE_UINT8": 2,
    "TYPE_INT8": 6,
    "TYPE_INT16": 7,
    "TYPE_INT32": 8,
    "TYPE_INT64": 9,
    "TYPE_FP16": 10,
    "TYPE_FP32": 11,
    "TYPE_BF16": 14,
}


def _field(text: str, previous_number: int) -> FieldDescriptorProto:
    declaration, _, number = text.partition("=")
    name, kind = declaration.removesuffix("*").split(":")
    field = FieldDescriptorProto(name=name, number=int(number or previous_number + 1))
    field.label = field.LABEL_REPEATED if declaration.endswith("*") else field.LABEL_OPTIONAL
    if kind in _MESSAGES:
        field.type, field.type_name = field.TYPE_MESSAGE, f".inference.{kind}"
    else:
        field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
    return field


def _build() -> dict[str, Any]:
    file = FileDescriptorProto(name="inference.proto", package="inference", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for text in fields.split():
            message.field.append(_field(text, message.field[-1].number if message.field else 0))
        if name in _UNIONS:
            message.oneof_decl.add(name="choice")
            for field in message.field:
                field.oneof_index = 0
    classes = message_factory.GetMessages([file], DescriptorPool())
    return {name.removeprefix("inference."): each for name, each in classes.items()}


MESSAGES = _build()
