"""Writes tiny checkpoints with random weights, as Hugging Face's libraries save them."""

import json
import string

import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

WIDTH, POSITIONS, IMAGE_SIZE = 32, 64, 32
WORDS = ["the", "a", "cat", "dog", "sat", "on", "mat", "hello", "world", "query", "passage", "is"]
VOCABULARY = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
    *string.ascii_lowercase + string.digits + string.punctuation,
    *(f"##{each}" for each in string.ascii_lowercase + string.digits),
    *(word for word in WORDS if len(word) > 1),
]


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=1), encoding="utf-8")


def edit_json(path, **changes):
    write_json(path, (json.loads(path.read_bytes()) if path.exists() else {}) | changes)


class RandomWeights(dict):
    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)

    def add(self, name, *shape, scale=1.0, mean=0.0):
        self[name] = np.float32(mean + scale * self.random.standard_normal(shape))

    def linear(self, name, outputs, *inputs, bias=True):
        self.add(f"{name}.weight", outputs, *inputs, scale=np.prod(inputs) ** -0.5)
        if bias:
            self.add(f"{name}.bias", outputs, scale=0.1)

    def norm(self, name, width=WIDTH):
        self.add(f"{name}.weight", width, scale=0.1, mean=1)
        self.add(f"{name}.bias", width, scale=0.1)

    def convolution(self, name, outputs, inputs, size):
        self.linear(f"{name}.convolution", outputs, inputs, size, size, bias=False)
        self.norm(f"{name}.normalization", outputs)
        self.add(f"{name}.normalization.running_mean", outputs, scale=0.1)
        self.add(f"{name}.normalization.running_var", outputs, scale=0.1, mean=1)

    def transformer_layers(self, base, config, attention, norms):
        width, inner = config["hidden_size"], config["intermediate_size"]
        for index in range(config["num_hidden_layers"]):
            layer = f"{base}encoder.layer.{index}"
            for name in ("query", "key", "value"):
                self.linear(f"{layer}.attention.{attention}.{name}", width, width)
            self.linear(f"{layer}.attention.output.dense", width, width)
            self.linear(f"{layer}.intermediate.dense", inner, width)
            self.linear(f"{layer}.output.dense", width, inner)
            for name in norms:
                self.norm(f"{layer}.{name}", width)

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        safetensors.numpy.save_file(dict(self), folder / "model.safetensors", {"format": "pt"})


def _bert(weights, base, config, labels):
    width = config["hidden_size"]
    tables = {"word": "vocab_size", "position": "max_position_embeddings"}
    for name, size in (tables | {"token_type": "type_vocab_size"}).items():
        weights.add(f"{base}embeddings.{name}_embeddings.weight", config[size], width)
    weights.norm(f"{base}embeddings.LayerNorm", width)
    norms = ["attention.output.LayerNorm", "output.LayerNorm"]
    weights.transformer_layers(base, config, "self", norms)
    weights.linear(f"{base}pooler.dense", width, width)
    if labels:
        weights.linear("classifier", labels, width)


def _vit(weights, base, config, labels):
    width, patch = config["hidden_size"], config["patch_size"]
    weights.linear(f"{base}embeddings.patch_embeddings.projection", width, 3, patch, patch)
    weights.add(f"{base}embeddings.cls_token", 1, 1, width)
    weights.add(f"{base}embeddings.position_embeddings", 1, (IMAGE_SIZE // patch) ** 2 + 1, width)
    weights.transformer_layers(base, config, "attention", ["layernorm_before", "layernorm_after"])
    weights.norm(f"{base}layernorm", width)
    if labels:
        weights.linear("classifier", labels, width)


def _resnet(weights, base, config, labels):
    weights.convolution(f"{base}embedder.embedder", 8, 3, 7)
    for stage, (inputs, outputs) in enumerate([(8, 16), (16, WIDTH)]):
        block = f"{base}encoder.stages.{stage}.layers.0"
        weights.convolution(f"{block}.shortcut", outputs, inputs, 1)
        weights.convolution(f"{block}.layer.0", outputs, inputs, 3)
        weights.convolution(f"{block}.layer.1", outputs, outputs, 3)
    if labels:
        weights.linear("classifier.1", labels, WIDTH)


_TRANSFORMER = {
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_TEXT = {
    "vocab_size": len(VOCABULARY),
    "max_position_embeddings": POSITIONS,
    "type_vocab_size": 2,
    "pad_token_id": 0,
}
_FAMILIES = {
    "Bert": (_bert, _TRANSFORMER | _TEXT),
    "ViT": (_vit, _TRANSFORMER | {"image_size": IMAGE_SIZE, "patch_size": 8}),
    "ResNet": (
        _resnet,
        {"embedding_size": 8, "hidden_sizes": [16, WIDTH], "depths": [1, 1], "layer_type": "basic"},
    ),
}


def write_tokenizer(folder, limit=POSITIONS):
    ids = {token: index for index, token in enumerate(VOCABULARY)}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(VOCABULARY[:5])
    settings = {"tokenizer_class": "BertTokenizer", "model_max_length": limit}
    write_json(folder / "tokenizer_config.json", settings)
    tokenizer.save(str(folder / "tokenizer.json"))


def write_modules(folder, *modules):
    """Lists modules after the encoder, each a class name with its settings."""
    entries = [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}
    ]
    for index, (kind, settings) in enumerate(modules, 1):
        path, name = f"{index}_{kind}", f"sentence_transformers.models.{kind}"
        entries.append({"idx": index, "name": str(index), "path": path, "type": name})
        if settings is not None:
            write_json(folder / path / "config.json", settings)
    write_json(folder / "modules.json", entries)


def write_checkpoint(
    folder,
    architecture="BertModel",
    *,
    labels=None,
    pooling="mean",
    normalize=True,
    max_seq_length=None,
    prompts=None,
    seed=0,
    **settings,
):
    """`pooling` is a mode, a Pooling's settings, or None for a folder without modules.json."""
    family = next(name for name in _FAMILIES if architecture.startswith(name))
    fill, config = _FAMILIES[family]
    has_head = architecture.endswith("Classification")
    config = config | {"model_type": family.lower(), "architectures": [architecture]} | settings
    labels = (labels or ["no", "yes"]) if has_head else []
    if labels:
        config["id2label"] = dict(enumerate(labels))
    weights = RandomWeights(seed)
    fill(weights, f"{family.lower()}." * has_head, config, len(labels))
    weights.save(folder)
    write_json(folder / "config.json", config)
    if family != "Bert":
        preprocessor = {
            "image_processor_type": "ViTImageProcessor",
            "size": {"height": IMAGE_SIZE, "width": IMAGE_SIZE},
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        }
        write_json(folder / "preprocessor_config.json", preprocessor)
        return folder
    write_tokenizer(folder, config["max_position_embeddings"])
    if pooling and not has_head:
        pooling = pooling if isinstance(pooling, dict) else {"pooling_mode": pooling}
        pooling = {"embedding_dimension": config["hidden_size"]} | pooling
        write_modules(folder, ("Pooling", pooling), *[("Normalize", None)] * normalize)
    if max_seq_length:
        write_json(folder / "sentence_bert_config.json", {"max_seq_length": max_seq_length})
    if prompts:
        write_json(folder / "config_sentence_transformers.json", {"prompts": prompts})
    return folder


def packed(model, sequences, **more):
    """A packed model's inputs for lists of token ids."""
    ids = np.int32([each for sequence in sequences for each in sequence])
    inputs = {
        "input_ids": ids,
        "lengths": np.int32([len(each) for each in sequences]),
        "token_type_ids": np.zeros_like(ids),
        "prompt_lengths": np.zeros(len(sequences), np.int32),
    } | more
    return {each.name: inputs[each.name] for each in model.inputs}
