"""Message classes from the .proto files, which `make protos` compiles to descriptor sets."""

from functools import cache
from importlib.resources import files
from typing import Any


@cache
def messages(package: str, name: str) -> dict[str, Any]:
    """The classes of a package's NAME.proto, by their full names.

    They live in a pool of their own. Generated code would tie us to one release of protobuf, and
    would collide with tritonclient's in a program that imports both.
    """
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    compiled = files(package).joinpath(f"{name}.binpb").read_bytes()
    schema = descriptor_pb2.FileDescriptorSet.FromString(compiled).file
    return dict(message_factory.GetMessages(schema, descriptor_pool.DescriptorPool()))
