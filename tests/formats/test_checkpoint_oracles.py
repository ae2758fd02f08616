"""Small random checkpoints of every family, against transformers and sentence-transformers."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import primserve
from primserve import formats
from primserve.formats.checkpoint import read_task, save_model
from tests.checkpoints import (
    WIDTH,
    RandomWeights,
    edit_json,
    packed,
    write_checkpoint,
    write_json,
    write_modules,
)
from tests.support import assert_close

LABELS = {"num_labels": 3}
LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TEXT = LAYERS | {"num_attention_heads": 4, "vocab_size": 50, "max_position_embeddings": 302}
IDS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
TEXT_FAMILIES = {
    "Bert": TEXT | {"hidden_act": "gelu_new", "layer_norm_eps": 1e-3},
    "DistilBert": {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 2, "activation": "relu"}
    | {"vocab_size": 50, "sinusoidal_pos_embds": True},
    "Roberta": TEXT | {"type_vocab_size": 1},
    "XLMRoberta": TEXT | {"hidden_act": "silu"},
    "Camembert": TEXT | {"type_vocab_size": 1, "pad_token_id": 0},
    "MPNet": TEXT,
    "ModernBert": TEXT | IDS | {"cls_token_id": 0, "sep_token_id": 2, "local_attention": 10},
}
TEXTS = ["the cat sat on the mat", "hello", "a dog is 42 things, or none!"]


def saved(folder, family, head, settings, dtype=torch.float32, **options):
    """Saves a model whose every weight matters, and returns it in double precision."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**settings)
    model = getattr(transformers, family + head)(config).eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                is_scale = tensor.dim() == 1 and name.endswith(("weight", "running_var"))
                spread = tensor[0].numel() ** -0.5 if tensor.dim() > 1 else 0.1
                tensor.copy_(torch.randn_like(tensor).mul(spread).add(is_scale).to(dtype))
    model.to(dtype).save_pretrained(folder, **options)
    return type(model).from_pretrained(folder).double()


def check_text(folder, oracle, head):
    # The longest spans two blocks of keys, and all of MPNet's buckets. Pad ids are among the ids.
    random = np.random.default_rng(0)
    sequences = [random.integers(50, size=length).tolist() for length in (7, 300, 1, 33)]
    model, expected = primserve.load(folder), []
    has_types = "token_type_ids" in [each.name for each in model.inputs]
    for ids in map(torch.tensor, sequences):
        types = {"token_type_ids": ids[None] % 2} if has_types else {}
        if head.endswith("Classification"):
            expected.append(oracle(ids[None], **types).logits.reshape(-1, 3))
        else:
            expected.append(oracle.base_model(ids[None], **types).last_hidden_state.mean(1))
    inputs = packed(model, sequences, token_type_ids=np.concatenate(sequences) % 2)
    results = model.run(inputs)
    assert_close(next(iter(results.values())), torch.cat(expected).detach().numpy(), 2e-5)
    again = primserve.load(save_model(formats.read(folder), folder, folder / "saved", False))
    np.testing.assert_equal(again.run(inputs), results)


@pytest.mark.parametrize("head", ["Model", "ForSequenceClassification", "ForTokenClassification"])
@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_text_families(tmp_path, family, head):
    check_text(tmp_path, saved(tmp_path, family, head, TEXT_FAMILIES[family] | LABELS), head)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_shards_of_narrow_floats_under_a_language_models_head(tmp_path, dtype):
    oracle = saved(tmp_path, "Bert", "ForMaskedLM", TEXT, dtype, max_shard_size="10KB")
    assert len([*tmp_path.glob("*.safetensors")]) > 2
    check_text(tmp_path, oracle, "ForMaskedLM")


def test_modernbert_with_biases_mean_pooling_and_the_old_spelling(tmp_path):
    old = {"global_attn_every_n_layers": 2, "global_rope_theta": 500.0, "local_rope_theta": 30.0}
    biases = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
    settings = TEXT_FAMILIES["ModernBert"] | LABELS | old | biases
    settings |= {"classifier_pooling": "mean", "num_hidden_layers": 3}
    oracle = saved(tmp_path, "ModernBert", head := "ForSequenceClassification", settings)
    check_text(tmp_path, oracle, head)
    edit_json(tmp_path / "config.json", rope_parameters=None, layer_types=None, **old)
    check_text(tmp_path, oracle, head)
    with pytest.raises(primserve.InputError, match=r"positions.*302 is outside"):
        (model := primserve.load(tmp_path)).run(packed(model, [[5] * 303]))


VIT = LAYERS | {"num_attention_heads": 4, "image_size": 24, "patch_size": 8}
RESNET = {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [2, 2]}


@pytest.mark.parametrize(
    ("family", "head", "settings"),
    [
        ("ViT", "ForImageClassification", VIT),
        ("ViT", "Model", VIT | {"qkv_bias": False, "image_size": [24, 24]}),
        ("ResNet", "ForImageClassification", RESNET),
        ("ResNet", "Model", RESNET | {"layer_type": "basic", "downsample_in_first_stage": True}),
        ("ResNet", "Model", RESNET | {"downsample_in_bottleneck": True, "hidden_act": "silu"}),
    ],
)
def test_image_families(tmp_path, family, head, settings):
    oracle, pixels = saved(tmp_path, family, head, settings | LABELS), torch.randn(2, 3, 24, 24)
    result = oracle(pixels.double())
    if head != "Model":
        expected = {"logits": result.logits, "scores": result.logits.softmax(1)}
    elif family == "ViT":
        expected = {"image_embedding": result.last_hidden_state[:, 0]}
    else:
        expected = {"image_embedding": result.pooler_output.flatten(1)}

    def check(path):
        model = primserve.load(path)
        found = model.run({"pixel_values": pixels.numpy()})
        assert found.keys() == expected.keys()
        assert not model.batching_obstacle
        for name, tensor in expected.items():
            assert_close(found[name], tensor.detach().numpy(), 2e-5)

    check(tmp_path)
    check(save_model(formats.read(tmp_path), tmp_path, tmp_path / "saved", False))
    # The names that the library has for the tensors in memory may differ from those it saves.
    safetensors.torch.save_file(oracle.float().state_dict(), tmp_path / "model.safetensors")
    check(tmp_path)


def export(folder):
    """Replaces a checkpoint's weights with an ONNX export of its encoder."""

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager")

        def forward(self, ids, mask):
            return self.model(ids, mask).last_hidden_state

    names, axes = ["input_ids", "attention_mask"], {0: "batch", 1: "tokens"}
    (folder / "onnx").mkdir()
    torch.onnx.export(
        Encoder().eval(),
        (torch.ones(2, 3, dtype=torch.long), torch.tensor([[1, 1, 1], [1, 1, 0]])),
        folder / "onnx/model.onnx",
        input_names=names,
        output_names=["last_hidden_state"],
        dynamic_axes=dict.fromkeys(names, axes),
        dynamo=False,
    )
    (folder / "model.safetensors").unlink()


def check_embeddings(folder, prompt="", as_onnx=False):
    library = SentenceTransformer(str(folder), device="cpu")
    expected = library.encode(TEXTS, prompt=prompt)
    tokens = library.tokenizer([prompt + text for text in TEXTS], padding=True, return_tensors="np")
    prompts = np.int32([len(library.tokenizer(prompt).input_ids) - 1 if prompt else 0] * len(TEXTS))
    if as_onnx:
        export(folder)
    model = primserve.load(folder)
    if as_onnx:
        inputs = {
            each.name: {**tokens, "prompt_lengths": prompts}[each.name] for each in model.inputs
        }
    else:
        rows = zip(tokens.input_ids, tokens.attention_mask, strict=True)
        inputs = packed(model, [ids[mask == 1] for ids, mask in rows], prompt_lengths=prompts)
    assert_close(model.run(inputs)["sentence_embedding"], expected, 2e-5)


MODES = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]


@pytest.mark.parametrize(
    "pooling",
    [
        None,
        {"pooling_mode": "cls"},
        {"pooling_mode": "cls", "include_prompt": False},
        {"pooling_mode": MODES},
        {"pooling_mode": MODES, "include_prompt": False},
        {"pooling_mode_mean_tokens": False},
        {"pooling_mode_lasttoken": True, "pooling_mode_max_tokens": True},
        {"pooling_mode_cls_token": True, "pooling_mode": "mean"},
    ],
)
def test_pooling_is_the_folders_and_nothing_is_normalised_unasked(tmp_path, pooling):
    check_embeddings(write_checkpoint(tmp_path, pooling=pooling, normalize=False), "query: ")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("as_onnx", [False, True])
def test_dense_layers_and_norms_follow_the_pooling(tmp_path, as_onnx):
    pooling = {"embedding_dimension": WIDTH, "pooling_mode": MODES, "include_prompt": False}
    identity = {"activation_function": "torch.nn.modules.linear.Identity", "bias": False}
    write_modules(
        write_checkpoint(tmp_path),
        ("Pooling", pooling),
        ("Dense", {"in_features": 6 * WIDTH, "out_features": 12}),
        ("Dense", {"in_features": 12, "out_features": 8, "use_residual": True} | identity),
        ("LayerNorm", {"dimension": 8}),
        ("Normalize", None),
    )
    first, second, norm = map(RandomWeights, range(3))
    first.linear("linear", 12, 6 * WIDTH)
    second.linear("linear", 8, 12, bias=False)
    second.linear("residual", 8, 12, bias=False)
    norm.norm("norm", 8)
    for weights, name in ((first, "2_Dense"), (second, "3_Dense"), (norm, "4_LayerNorm")):
        weights.save(tmp_path / name)
    check_embeddings(tmp_path, "query: ", as_onnx)


def test_a_folder_as_sentence_transformers_saves_it_today(tmp_path):
    old = write_checkpoint(tmp_path / "old", max_seq_length=30, prompts={"query": "query: "})
    SentenceTransformer(str(old), device="cpu").save(str(tmp_path / "new"), create_model_card=False)
    check_embeddings(tmp_path / "new")
    task = read_task(tmp_path / "new", ["input_ids"], ["sentence_embedding"])
    assert (task.max_length, task.prompts["query"], task.normalized) == (30, "query: ", True)


@pytest.mark.parametrize("has_modules", [False, True])
def test_a_cross_encoder_reads_the_token_types_of_a_pair(tmp_path, has_modules):
    old, new = tmp_path / "old", tmp_path / "new"
    write_checkpoint(
        old, "BertModel" if has_modules else "BertForSequenceClassification", labels=["score"]
    )
    if has_modules:
        dense = {"in_features": WIDTH, "out_features": 1, "module_output_name": "scores"}
        pooling = {"embedding_dimension": WIDTH, "pooling_mode": "cls"}
        write_modules(old, ("Pooling", pooling), ("Dense", dense))
        write_json(old / "config_sentence_transformers.json", {"model_type": "CrossEncoder"})
        (weights := RandomWeights()).linear("linear", 1, WIDTH)
        weights.save(old / "2_Dense")
    library, pair = CrossEncoder(str(old), device="cpu"), TEXTS[:2]
    library.save(str(new), create_model_card=False)
    assert json.loads((new / "modules.json").read_bytes())
    model, tokens = primserve.load(new), library.tokenizer(*pair)
    types = np.int32(tokens.token_type_ids)
    found = model.run(packed(model, [tokens.input_ids], token_type_ids=types))
    assert_close(found["relevance"][0], library.predict([pair]), 2e-5)
    assert read_task(new, ["input_ids"], found).is_reranker
