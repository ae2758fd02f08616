"""The families that load from a checkpoint, by the `model_type` in config.json."""

from primserve.formats.checkpoint.bert import (
    Bert,
    Camembert,
    DistilBert,
    MPNet,
    Roberta,
    XlmRoberta,
)
from primserve.formats.checkpoint.family import Family
from primserve.formats.checkpoint.modernbert import ModernBert
from primserve.formats.checkpoint.resnet import ResNet
from primserve.formats.checkpoint.vit import ViT

FAMILIES: dict[str, type[Family]] = {
    "bert": Bert,
    "camembert": Camembert,
    "distilbert": DistilBert,
    "modernbert": ModernBert,
    "mpnet": MPNet,
    "resnet": ResNet,
    "roberta": Roberta,
    "vit": ViT,
    "xlm-roberta": XlmRoberta,
}
