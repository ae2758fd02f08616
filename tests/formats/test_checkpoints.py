"""Checkpoint folders: what they say, what is refused, and that a batch changes no bit."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy
from onnx import TensorProto, helper, numpy_helper, save

import primserve
from primserve import formats
from primserve.formats.checkpoint import read_task, save_model
from tests.checkpoints import (
    POSITIONS,
    VOCABULARY,
    WIDTH,
    edit_json,
    packed,
    write_checkpoint,
    write_json,
    write_modules,
)
from tests.support import assert_close

MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
CLASSIFIER = "BertForSequenceClassification"


def task_of(path):
    model = primserve.load(path)
    return read_task(
        path, *([each.name for each in side] for side in (model.inputs, model.outputs))
    )


def random_ids(*lengths):
    random = np.random.default_rng(0)
    return [random.integers(len(VOCABULARY), size=length).tolist() for length in lengths]


def run(folder, sequences=([2, 9, 3], [2, 3])):
    model = primserve.load(folder)
    return model.run(packed(model, sequences))


@pytest.mark.parametrize("fpmath", ["f32", "bf16"])
@pytest.mark.parametrize(
    "options",
    [{"pooling": {"pooling_mode": MODES}}, {"architecture": CLASSIFIER, "labels": ["score"]}],
)
def test_a_text_has_the_same_bits_alone_and_in_any_batch_on_any_threads(tmp_path, options, fpmath):
    sizes = {"max_position_embeddings": 600, "hidden_size": 72, "intermediate_size": 1100}
    folder, sequences = (
        write_checkpoint(tmp_path, **options, **sizes),
        random_ids(5, 1, 590, 2, 17, 64, 3, 9, 257),
    )
    one, many = (primserve.load(folder, threads, fpmath=fpmath) for threads in (1, 5))
    alone = [one.run(packed(one, [each])) for each in sequences]
    for model, order in ((one, range(9)), (many, range(8, -1, -1)), (many, [2]), (many, [1, 3])):
        for name, rows in model.run(packed(model, [sequences[i] for i in order])).items():
            np.testing.assert_array_equal(rows, np.concatenate([alone[i][name] for i in order]))


def test_empty_sequences_and_tokens_left_over_change_no_other_result(tmp_path):
    model = primserve.load(write_checkpoint(tmp_path, pooling={"pooling_mode": MODES}))
    a, b, rest = random_ids(4, 6, 9)
    found = model.run(packed(model, [a, b, rest], lengths=[0, 4, 0, 6, 0]))["sentence_embedding"]
    np.testing.assert_array_equal(
        found[1::2], model.run(packed(model, [a, b]))["sentence_embedding"]
    )
    assert any(step.primitive == "attention" and step.flops for step in model.profile())


@pytest.mark.parametrize(
    ("ids", "lengths", "message"),
    [
        ([2, 3], [3], "the lengths add up to 3, but there are 2 tokens"),
        ([2, 3], [2**31 - 1] * 3, "the lengths add up to 6442450941"),
        ([2, 3], [3, -1], "sequence 1 has a length of -1"),
        ([2, 999], [2], "word_embeddings.*999 is outside"),
        ([2] * (POSITIONS + 1), [POSITIONS + 1], "position_embeddings.*64 is outside"),
    ],
)
def test_packed_inputs_that_make_no_sense_are_refused(tmp_path, ids, lengths, message):
    model = primserve.load(write_checkpoint(tmp_path))
    with pytest.raises(primserve.InputError, match=message):
        model.run(packed(model, [ids], lengths=lengths))


@pytest.mark.parametrize(
    ("labels", "problem_type", "activation"),
    [
        ("ab", None, "softmax"),
        ("a", None, "sigmoid"),
        ("a", "single_label_classification", "sigmoid"),
        ("ab", "multi_label_classification", "sigmoid"),
        ("a", "regression", "identity"),
    ],
)
def test_scores_follow_the_problem_type(tmp_path, labels, problem_type, activation):
    results = run(write_checkpoint(tmp_path, CLASSIFIER, labels=labels, problem_type=problem_type))
    x = results["logits"].astype(float)
    softmax = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    expected = {"softmax": softmax, "sigmoid": 1 / (1 + np.exp(-x)), "identity": x}
    assert_close(results["scores"], expected[activation])
    task = task_of(tmp_path)
    assert (task.activation, task.labels, task.is_reranker) == (
        activation,
        (*labels,),
        labels == "a",
    )
    if task.is_reranker:
        assert_close(results["relevance"], expected["sigmoid"])


def test_labels_are_ordered_by_number(tmp_path):
    labels = [f"label {index}" for index in range(12)]
    write_checkpoint(tmp_path, CLASSIFIER, labels=labels)
    edit_json(
        tmp_path / "config.json", id2label=dict(sorted((str(i), x) for i, x in enumerate(labels)))
    )
    assert task_of(tmp_path).labels == tuple(labels)


def test_the_length_limit_is_the_first_that_the_folder_states(tmp_path):
    write_checkpoint(tmp_path, max_seq_length=20)
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=10)
    assert task_of(tmp_path).max_length == 20
    (tmp_path / "sentence_bert_config.json").rename(tmp_path / "sentence_roberta_config.json")
    assert task_of(tmp_path).max_length == 20
    (tmp_path / "sentence_roberta_config.json").unlink()
    assert task_of(tmp_path).max_length == 10
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=int(1e30))
    assert task_of(tmp_path).max_length == POSITIONS
    edit_json(tmp_path / "config.json", model_type="roberta", pad_token_id=1)
    assert task_of(tmp_path).max_length == POSITIONS - 2


def test_pooling_that_is_assumed_is_said_to_be(tmp_path):
    assert not task_of(write_checkpoint(tmp_path / "a")).assumed
    task = task_of(write_checkpoint(tmp_path / "b", pooling=None))
    assert (task.pooling, task.normalized) == (("mean",), False)
    assert "mean" in task.assumed[0]


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"model_type": "deberta-v2"}, "model_type 'deberta-v2' is not supported"),
        ("config.json", {"position_embedding_type": "alibi"}, "position_embedding_type = 'alibi'"),
        ("config.json", {"hidden_act": "quick_gelu"}, "activation 'quick_gelu'"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("config.json", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "own.Model"),
        ("config.json", {"num_hidden_layers": 3}, "no tensor 'encoder.layer.2.attention"),
        ("config.json", {"num_hidden_layers": 0}, "num_hidden_layers"),
        ("config.json", {"num_attention_heads": 5}, "5 attention heads do not divide"),
        ("config.json", {"model_type": "modernbert", "rope_scaling": {"a": 1}}, "rope_scaling"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode.*median"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat template"),
        ("sentence_bert_config.json", {"modality_config": {"text": {"method": "a"}}}, "method"),
        (
            "sentence_bert_config.json",
            {"modality_config": {"text": {"method_output_name": "pooler_output"}}},
            "method_output_name",
        ),
        ("config_sentence_transformers.json", {"default_prompt_name": "q"}, "no prompt 'q'"),
    ],
)
def test_a_setting_that_would_change_the_result_is_refused_by_name(
    tmp_path, file, changes, message
):
    edit_json(write_checkpoint(tmp_path) / file, **changes)
    with pytest.raises(primserve.ModelError, match=message):
        task_of(tmp_path)


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([("SpladePooling", {})], "SpladePooling"),
        ([("Pooling", {}), ("Router", {})], "Router"),
        ([("LogitScore", {})], "LogitScore"),
        ([("Pooling", None)], "1_Pooling/config.json: the file is missing"),
        (
            [("Pooling", {}), ("Dense", {"out_features": 4})],
            "2_Dense: model.safetensors is missing",
        ),
    ],
)
def test_a_module_is_never_skipped(tmp_path, modules, message):
    write_modules(write_checkpoint(tmp_path, pooling=None), *modules)
    with pytest.raises(primserve.ModelError, match=message):
        primserve.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["BertForQuestionAnswering"]}, "'BertForQuestionAnswering' is not"),
        ({"id2label": {"0": "a", "2": "b"}}, "no label for 1"),
        ({"id2label": {"0": "a"}}, "id2label has 1 labels, but the model gives 2"),
    ],
)
def test_a_head_that_is_not_the_configs_is_refused(tmp_path, changes, message):
    edit_json(write_checkpoint(tmp_path, CLASSIFIER) / "config.json", **changes)
    with pytest.raises(primserve.ModelError, match=message):
        primserve.load(tmp_path)


def test_weights_are_safetensors_within_the_folder(tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(primserve.ModelError, match="pickled"):
        primserve.load(folder)
    write_json(folder / "model.safetensors.index.json", {"weight_map": {"a": "../other"}})
    with pytest.raises(primserve.ModelError, match="outside the model's folder"):
        primserve.load(folder)
    entries = json.loads((folder / "modules.json").read_bytes())
    write_json(folder / "modules.json", [entries[0], entries[1] | {"path": ".."}])
    with pytest.raises(primserve.ModelError, match="not a folder within"):
        primserve.load(folder)


def test_tensors_named_as_tensorflow_did_and_files_as_editors_save_them(tmp_path):
    expected, file = run(write_checkpoint(tmp_path, pooling="max")), tmp_path / "model.safetensors"
    old = {
        re.sub("Norm.weight", "Norm.gamma", re.sub("Norm.bias", "Norm.beta", f"bert.{name}")): each
        for name, each in safetensors.numpy.load(file.read_bytes()).items()
    }
    safetensors.numpy.save_file(old, file)
    for name, encoding in (("config.json", "utf-16"), ("1_Pooling/config.json", "utf-8-sig")):
        (tmp_path / name).write_text((tmp_path / name).read_text(), encoding, newline="\r\n")
    np.testing.assert_equal(run(tmp_path), expected)


def write_export(path, output="last_hidden_state", more_inputs=()):
    """An encoder that only looks its tokens up. Returns its table."""
    table = np.float32(np.random.default_rng(0).standard_normal((len(VOCABULARY), WIDTH)))
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "tokens"])
        for name in ("input_ids", "attention_mask", *more_inputs)
    ]
    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", "input_ids"], [output])],
        "encoder",
        inputs,
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, ["batch", "tokens", WIDTH])],
        [numpy_helper.from_array(table, "table")],
    )
    path.parent.mkdir(exist_ok=True)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    return table


@pytest.mark.parametrize("file", ["model.onnx", "onnx/model.onnx"])
def test_an_export_of_any_family_is_pooled_by_its_mask(tmp_path, file):
    pooling = {"pooling_mode": ["cls", "lasttoken", "mean"]}
    write_checkpoint(tmp_path, pooling=pooling, normalize=False, model_type="other")
    table, ids = write_export(tmp_path / file), np.arange(8).reshape(2, 4)
    inputs = {"input_ids": ids, "attention_mask": [[0, 1, 1, 1], [1, 1, 0, 0]]}
    expected = [np.hstack([x[0], x[-1], x.mean(0)]) for x in (table[1:4], table[4:6])]
    for path in (tmp_path, tmp_path / file):
        results = primserve.load(path).run(inputs)
        assert list(results) == ["last_hidden_state", "sentence_embedding"]
        assert_close(results["sentence_embedding"], np.array(expected))
        assert not task_of(path).is_packed


@pytest.mark.parametrize("options", [{"output": "logits"}, {"more_inputs": ["decoder_input_ids"]}])
def test_an_export_that_is_no_encoder_stays_a_tensor_model(tmp_path, options):
    write_export(write_checkpoint(tmp_path, pooling=None) / "model.onnx", **options)
    assert len(primserve.load(tmp_path).outputs) == 1
    assert task_of(tmp_path) is None


@pytest.mark.parametrize(
    ("module", "message"),
    [(("Router", {}), "Router"), (("Dense", {"out_features": 4}), "safetensors is missing")],
)
def test_an_export_with_a_module_that_we_lack_runs_but_never_embeds(tmp_path, module, message):
    write_export(write_checkpoint(tmp_path) / "model.onnx")
    write_modules(tmp_path, ("Pooling", {"include_prompt": False}), module)
    model = primserve.load(tmp_path)
    assert (len(model.inputs), len(model.outputs)) == (2, 1)
    with pytest.raises(primserve.ModelError, match=message):
        task_of(tmp_path)
    assert save_model(formats.read(tmp_path), tmp_path, tmp_path / "saved", False).exists()


def test_a_saved_model_keeps_its_task_and_not_that_of_the_one_it_replaces(tmp_path):
    saved = tmp_path / "saved"
    first = write_checkpoint(tmp_path / "a", pooling="cls", max_seq_length=9, prompts={"q": "q: "})
    second = write_checkpoint(tmp_path / "b", CLASSIFIER)
    for source in (first, second):
        save_model(formats.read(source), source, saved, force=source == second)
        assert vars(task_of(saved)) == vars(task_of(source)) | {"folder": saved}
        np.testing.assert_equal(run(saved), run(source))
    with pytest.raises(primserve.Error, match=r"config\.json exists"):
        save_model(formats.read(first), first, second, force=False)
