"""The families that load from a checkpoint, by the `model_type` in config.json."""

from primserve.formats.checkpoint.bert import (
    Bert,
    Camembert,
    DistilBert,
    MPNet,
    Roberta,
    XlmRoberta,
)
from primserve.formats.checkpoint.decoder import Llama, Mistral, Qwen2, Qwen3
from primserve.formats.checkpoint.family import Family
from primserve.formats.checkpoint.modernbert import ModernBert
from primserve.formats.checkpoint.resnet import ResNet
from primserve.formats.checkpoint.vit import ViT

FAMILIES: dict[str, type[Family]] = {
    "bert": Bert,
    "camembert": Camembert,
    "distilbert": DistilBert,
    "llama": Llama,
    "mistral": Mistral,
    "modernbert": ModernBert,
    "mpnet": MPNet,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "resnet": ResNet,
    "roberta": Roberta,
    "vit": ViT,
    "xlm-roberta": XlmRoberta,
}
