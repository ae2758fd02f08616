"""Texts in Python. The oracle is the model's tensors, fed as `tokenizers` itself joins and cuts."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from tokenizers import Tokenizer, processors

import primserve
from primserve import InputError, ModelError
from primserve.ledger import Charge
from primserve.tasks import Classify, Embed, Rerank, Tokenize, TooLongError, WrongTaskError
from primserve.tasks.text import TextPreparer
from tests.checkpoints import (
    VOCABULARY,
    WIDTH,
    edit_json,
    write_checkpoint,
    write_json,
    write_modules,
)
from tests.support import DIGITS, assert_close
from tests.tasks.support import encoded, run_alone, unit, words, write_export

TEXTS = [words(count) for count in (9, 1, 62, 30, 2)]
PROMPTS = {"query": "query is ", "document": "passage "}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("embedder"), prompts=PROMPTS)


@pytest.fixture(scope="module")
def embedder(folder):
    return primserve.load(folder)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    return primserve.load(write_checkpoint(folder, "BertForSequenceClassification", labels=["x"]))


def vector(model, encoding, **more):
    return run_alone(model, encoding, **more)["sentence_embedding"][0]


def change_tokenizer(folder, change):
    tokenizer = Tokenizer.from_file(file := str(folder / "tokenizer.json"))
    change(tokenizer)
    tokenizer.save(file)


def test_a_vector_has_the_same_bits_alone_and_in_any_batch(folder, embedder):
    expected = np.stack([vector(embedder, encoded(folder, text)) for text in TEXTS])
    assert np.array_equal(embedder.embed(TEXTS[0]), expected[0])
    # More than one run's tokens, and more than one step's characters.
    assert np.array_equal(embedder.embed(iter(TEXTS * 60)), np.tile(expected, (60, 1)))
    assert embedder.perform(Embed(TEXTS)).tokens == 104 + 2 * len(TEXTS)
    assert embedder.embed([]).shape == (0, WIDTH)


def test_padding_and_truncation_in_the_tokenizers_file_are_ignored(embedder, tmp_path):
    def bake(tokenizer):
        tokenizer.enable_truncation(16)
        tokenizer.enable_padding(length=16)

    change_tokenizer(write_checkpoint(tmp_path), bake)
    assert np.array_equal(primserve.load(tmp_path).embed(TEXTS), embedder.embed(TEXTS))


def test_the_limit_is_the_folders_and_a_longer_text_is_refused_with_its_length(tmp_path):
    model = primserve.load(write_checkpoint(tmp_path, max_seq_length=20))
    assert model.task.max_tokens == 20
    model.embed(words(18))
    with pytest.raises(TooLongError, match=r"input 1 has 21 tokens, .* limit of 20"):
        model.embed(["a", words(19)])


@pytest.mark.parametrize("direction", ["right", "left"])
@pytest.mark.parametrize(
    "text", [words(63), words(30_000), words(40) + " " * 3000 + words(41), "x" * 90 + words(999)]
)
def test_a_text_is_cut_as_the_library_cuts_the_whole(folder, embedder, direction, text):
    expected = vector(embedder, encoded(folder, text, limit=64, direction=direction))
    assert np.array_equal(embedder.embed(text, truncate=direction), expected)


def test_the_tokenizers_settings_choose_the_end_to_cut(embedder, tmp_path):
    edit_json(write_checkpoint(tmp_path) / "tokenizer_config.json", truncation_side="left")
    found = primserve.load(tmp_path).embed(words(99), truncate=True)
    assert np.array_equal(found, embedder.embed(words(99), truncate="left"))
    assert not np.array_equal(found, embedder.embed(words(99), truncate=True))


@pytest.mark.parametrize("piece", ["cat ", " ", "x"])
def test_only_a_window_of_a_huge_text_is_tokenised(embedder, monkeypatch, piece):
    def counting(self, texts, *rest, **options):
        read.extend(map(len, texts))
        return original(self, texts, *rest, **options)

    read, original, text = [], TextPreparer._encodings, piece * 10**7
    monkeypatch.setattr(TextPreparer, "_encodings", counting)
    with pytest.raises(TooLongError, match=f"has {len(text)} characters.* limit is 64 tokens"):
        embedder.embed(text)
    embedder.embed(text, truncate=True)
    assert sum(read) < 200_000


def test_prompts(folder, embedder, tmp_path):
    expected = vector(embedder, encoded(folder, "query is a cat"))
    assert np.array_equal(embedder.embed("a cat", prompt_name="query"), expected)
    write_checkpoint(tmp_path, prompts=PROMPTS)
    edit_json(tmp_path / "config_sentence_transformers.json", default_prompt_name="query")
    assert np.array_equal(primserve.load(tmp_path).embed("a cat"), expected)
    with pytest.raises(InputError, match="no prompt 'passage'; it has query, document"):
        embedder.embed("a cat", prompt_name="passage")


def test_pooling_may_leave_out_the_prompt_and_the_token_before_it(tmp_path):
    pooling = {"pooling_mode": "mean", "include_prompt": False}
    model = primserve.load(write_checkpoint(tmp_path, pooling=pooling, prompts=PROMPTS))
    expected = vector(model, encoded(tmp_path, "query is a cat"), prompt_lengths=np.int32([3]))
    assert np.array_equal(model.embed("a cat", prompt_name="query"), expected)
    assert np.array_equal(model.embed("a cat"), vector(model, encoded(tmp_path, "a cat")))


def test_vectors_are_normalised_only_if_the_folder_or_the_caller_asks(embedder, tmp_path):
    plain = primserve.load(write_checkpoint(tmp_path, normalize=False))
    raw = np.stack([vector(plain, encoded(tmp_path, text)) for text in TEXTS])
    assert np.linalg.norm(raw, axis=1).min() > 2
    assert np.array_equal(plain.embed(TEXTS), raw)
    assert np.array_equal(plain.embed(TEXTS, dimensions=5), raw[:, :5])
    assert_close(plain.embed(TEXTS, normalize=True), unit(raw))
    assert_close(short := embedder.embed(TEXTS, dimensions=21), unit(raw[:, :21]))
    assert np.array_equal(embedder.embed(TEXTS[3], dimensions=21), short[3])


def test_token_ids_are_taken_as_they_are(folder, embedder):
    ids = encoded(folder, text := words(70)).ids
    for direction in ("left", "right"):
        found = embedder.embed([ids], truncate=direction)
        assert np.array_equal(found, embedder.embed([text], truncate=direction))


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (["a", ""], {}, "input 1 is empty"),
        (["a", None], {}, "input 1: expected a text, got NoneType"),
        (["\ud800"], {}, "not valid Unicode"),
        ([b"\x89PNG"], {}, "takes texts"),
        ({"text": "a"}, {}, "got a dict"),
        ([[2, 100_257, 3]], {}, rf"expected ids in 0..{len(VOCABULARY) - 1}, got 100257"),
        ([[2, -1]], {}, "got -1"),
        ([[2.0]], {}, "got floats"),
        ([["a", "b"]], {}, "got strs"),
        ([[]], {}, "is empty"),
        ([[2] * 65], {}, "65 tokens"),
        (["a"], {"dimensions": 0}, "expected 1 to 32, got 0"),
        (["a"], {"dimensions": 33}, "expected 1 to 32, got 33"),
        (["a"], {"truncate": "middle"}, "expected 'left' or 'right'"),
    ],
)
def test_a_bad_request_names_its_fault(embedder, inputs, options, message):
    with pytest.raises(InputError, match=message):
        embedder.embed(inputs, **options)


def test_the_wrong_task_is_refused(embedder, reranker):
    with pytest.raises(WrongTaskError, match="does embedding, but this needs reranking"):
        embedder.rerank("a", ["b"])
    with pytest.raises(WrongTaskError, match="does reranking"):
        reranker.embed("a")
    digits = primserve.load(DIGITS)
    assert digits.task is None
    with pytest.raises(WrongTaskError, match="takes only tensors"):
        digits.classify("a")


@pytest.mark.parametrize("direction", ["right", "left"])
@pytest.mark.parametrize("query", [3, 30, 31, 45, 900])
def test_pairs_get_their_token_types_and_are_cut_longest_first(folder, reranker, query, direction):
    query, documents = words(query), [words(n, seed=1) for n in (1, 30, 31, 45, 58, 100, 4000)]
    pairs = [encoded(folder, query, each, limit=64, direction=direction) for each in documents]
    assert all(1 in pair.type_ids for pair in pairs)
    logits = np.float32([run_alone(reranker, pair)["logits"].item() for pair in pairs])
    found = reranker.rerank(query, documents, raw_scores=True, truncate=direction)
    assert np.array_equal(found, logits)
    assert_close(reranker.rerank(query, documents, truncate=direction), 1 / (1 + np.exp(-logits)))


def test_a_pair_is_not_cut_unasked_but_a_document_may_have_its_own_limit(reranker):
    document = words(60)
    with pytest.raises(TooLongError, match="document 1 with the query has 65 tokens"):
        reranker.rerank("a cat", ["a", document])
    found = reranker.perform(Rerank("a cat", [document], max_tokens_per_document=7))
    assert found.scores == reranker.rerank("a cat", [" ".join(document.split()[:7])])
    assert found.tokens == 12


def test_one_logit_gets_a_sigmoid_and_not_a_softmax(reranker):
    [[label]] = reranker.classify([("a cat", "the dog")])
    assert label["score"] == reranker.rerank("a cat", "the dog").item() < 1


def test_labels_come_best_first(tmp_path):
    labels = ["ant", "bee", "café"]
    model = primserve.load(
        write_checkpoint(tmp_path, "BertForSequenceClassification", labels=labels)
    )
    inputs = [("a cat",), ("a cat", "the dog")]
    for texts, found in zip(inputs, model.classify(inputs), strict=True):
        logits = run_alone(model, encoded(tmp_path, *texts))["logits"][0]
        scores, order = np.exp(logits) / np.exp(logits).sum(), np.argsort(-logits)
        assert [each["label"] for each in found] == [labels[index] for index in order]
        assert_close(np.float32([each["score"] for each in found]), scores[order])
        [[best]] = model.classify([texts], top_k=1, raw_scores=True)
        assert best == {"label": labels[order[0]], "score": logits.max()}
    assert model.classify("a cat") == model.classify(inputs)[0]
    with pytest.raises(InputError, match="a text or a pair of texts, got a list of 3"):
        model.classify([["a", "b", "c"]])


@pytest.mark.parametrize("start", [0, 700])
def test_entities_have_their_tokens_scores_and_their_place_in_the_whole_text(tmp_path, start):
    labels = ["B-X", "B-Y", "B-Z"]
    model = primserve.load(write_checkpoint(tmp_path, "BertForTokenClassification", labels=labels))
    text = "the " * start + "Cät,  " + words(60)
    tokens = encoded(tmp_path, text, limit=64, direction="left")
    scores = run_alone(model, tokens)["scores"]
    expected = [
        {"label": "XYZ"[row.argmax()], "score": row.max(), "start": a, "end": b, "text": text[a:b]}
        for row, (a, b) in zip(scores[1:-1], tokens.offsets[1:-1], strict=True)
    ]
    assert expected[0]["text"] == "Cät"
    assert model.perform(Classify(["a", text], truncate=True, direction="left"))[0][1] == expected


def test_tokens_are_listed_with_their_bytes(embedder):
    [tokens] = embedder.perform(Tokenize(["Thé cat"]))
    assert [tuple(token.values()) for token in tokens] == [
        (2, "[CLS]", True, None, None),
        (VOCABULARY.index("the"), "Thé", False, 0, 4),
        (VOCABULARY.index("cat"), "cat", False, 5, 8),
        (3, "[SEP]", True, None, None),
    ]
    assert len(embedder.perform(Tokenize([words(500)], add_special_tokens=False))[0]) == 500


def ids_of(folder, text, lower_case=False):
    preparer = TextPreparer.load(folder, 64, lower_case)
    example = preparer.example(preparer.encode([text], None), None, "it")
    return [VOCABULARY[each] for each in example.values[0]]


def test_case_follows_the_settings_beside_the_tokenizers_file(tmp_path):
    assert ids_of(write_checkpoint(tmp_path), "CAT") == ["[CLS]", "cat", "[SEP]"]
    edit_json(tmp_path / "tokenizer_config.json", do_lower_case=False)
    assert ids_of(tmp_path, "CAT cat")[1:-1] == ["[UNK]", "cat"]
    assert ids_of(tmp_path, "CAT cat", lower_case=True)[1:-1] == ["cat", "cat"]
    cased = primserve.load(tmp_path).embed(["CAT", "cat"])
    write_json(tmp_path / "sentence_bert_config.json", {"do_lower_case": True})
    assert np.array_equal(primserve.load(tmp_path).embed("CAT"), cased[1])


@pytest.mark.parametrize("template", ["[CLS] $A", "[CLS] $A [SEP]", "$A"])
def test_the_first_and_the_last_token_that_the_settings_ask_for_come_once(tmp_path, template):
    special = [("[CLS]", 2), ("[SEP]", 3)]
    processor = processors.TemplateProcessing(single=template, special_tokens=special)
    change_tokenizer(write_checkpoint(tmp_path), lambda t: setattr(t, "post_processor", processor))
    settings = {"bos_token": "[CLS]", "eos_token": {"content": "[SEP]"}}
    edit_json(
        tmp_path / "tokenizer_config.json", add_bos_token=True, add_eos_token=True, **settings
    )
    assert ids_of(tmp_path, "cat") == ["[CLS]", "cat", "[SEP]"]


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_a_bare_vocabulary_is_enough_for_bert(embedder, tmp_path, start, newline):
    (write_checkpoint(tmp_path) / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_bytes((start + newline.join(VOCABULARY) + newline).encode())
    texts = ["Héllo, 世界 [PAD] [MASK] cats!", *TEXTS]
    assert np.array_equal(primserve.load(tmp_path).embed(texts), embedder.embed(texts))
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="BertJapaneseTokenizer")
    with pytest.raises(primserve.UnsupportedError, match="BertJapaneseTokenizer"):
        primserve.load(tmp_path)


def test_a_bare_vocabulary_is_enough_for_roberta(tmp_path):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "a", "t", "Ġ", "at", "Ġat", "<mask>"]
    write_json(tmp_path / "vocab.json", {token: index for index, token in enumerate(tokens)})
    (tmp_path / "merges.txt").write_text("#version: 0.2\na t\nĠ at\n", encoding="utf-8")
    write_json(tmp_path / "config.json", {"model_type": "roberta"})
    preparer = TextPreparer.load(tmp_path, 64, False)
    pair = preparer.example(preparer.encode(["at at", "t <mask>"], None, Charge()), None, "it")
    assert pair.values.tolist() == [[0, 7, 8, 2, 2, 5, 9, 2], [0] * 8]
    assert [span[:2] for span in pair.spans] == [(0, 2), (3, 5)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", '{"model": '),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1"),
        ("tokenizer_config.json", json.dumps({"do_lower_case": "yes"})),
        ("tokenizer_config.json", json.dumps({"added_tokens_decoder": {"7": {"content": "new"}}})),
    ],
)
def test_a_broken_tokenizer_fails_a_checkpoint_and_leaves_an_export_its_tensors(
    tmp_path, name, content
):
    write_export(tmp_path / "export")
    for folder in (write_checkpoint(tmp_path / "checkpoint"), tmp_path / "export"):
        (folder / name).write_text(content)
    with pytest.raises(ModelError, match=name):
        primserve.load(tmp_path / "checkpoint")
    export = primserve.load(tmp_path / "export")
    assert "last_hidden_state" in export.run(export.sample_inputs())
    with pytest.raises(WrongTaskError, match=name):
        export.embed("a")


@pytest.mark.parametrize(
    "form", [{}, {"masked": False}, {"scales_by_batch": True}, {"shape": (1, 64)}], ids=str
)
def test_an_export_gives_each_text_what_onnx_runtime_gives_it_alone(tmp_path, form):
    def alone(text):
        ids = encoded(tmp_path, text).ids
        padding = [0] * (64 - len(ids)) if "shape" in form else []
        inputs = {"input_ids": [ids + padding], "attention_mask": [[1] * len(ids) + padding]}
        [states] = session.run(
            None, {each.name: inputs[each.name] for each in session.get_inputs()}
        )
        return states[0, : len(ids)].mean(axis=0)

    session = onnxruntime.InferenceSession(write_export(tmp_path, **form))
    model, texts = primserve.load(tmp_path), [*TEXTS, words(29), words(29, seed=1), words(27)]
    assert "mean pooling is assumed" in model.task.assumptions[0]
    assert (model.batching_obstacle is None) == (form in ({}, {"masked": False}))
    assert_close(found := model.embed(texts), np.stack([alone(text) for text in texts]))
    assert np.array_equal(found, [model.embed(text) for text in texts])


@pytest.mark.parametrize("include_prompt", [True, False])
def test_an_export_is_pooled_in_every_mode_and_can_still_be_batched(tmp_path, include_prompt):
    def pooled(text):
        ids, skipped = encoded(tmp_path, PROMPTS["query"] + text).ids, 0 if include_prompt else 3
        [states] = session.run(None, {"input_ids": [ids], "attention_mask": [[1] * len(ids)]})
        x, positions = states[0, skipped:], np.arange(len(ids))[skipped:] + 1
        means = x.mean(0), x.sum(0) / len(x) ** 0.5, np.average(x, 0, positions)
        return np.hstack([x[0], x[-1], x.max(0), *means])

    session = onnxruntime.InferenceSession(write_export(tmp_path))
    modes = ["cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    write_modules(tmp_path, ("Pooling", {"pooling_mode": modes, "include_prompt": include_prompt}))
    write_json(tmp_path / "config_sentence_transformers.json", {"prompts": PROMPTS})
    model, texts = primserve.load(tmp_path), [words(count) for count in (17, 20, 15, 1)]
    assert model.batching_obstacle is None
    assert_close(model.embed(texts, prompt_name="query"), np.float32([*map(pooled, texts)]))


@pytest.mark.parametrize(
    ("form", "reason"),
    [({"pooled_for": "task_id"}, "'task_id'"), ({"shape": (1, 64), "masked": False}, "no mask")],
)
def test_an_export_whose_inputs_a_text_cannot_fill_takes_only_tensors(tmp_path, form, reason):
    model = primserve.load(write_export(tmp_path, **form))
    assert model.task is None
    with pytest.raises(WrongTaskError, match=reason):
        model.embed("a")


def test_an_export_whose_mask_has_a_default_takes_only_tensors(tmp_path):
    proto = onnx.load(path := write_export(tmp_path))
    default = onnx.numpy_helper.from_array(np.ones((1, 1), np.int64), "attention_mask")
    proto.graph.initializer.append(default)
    onnx.save(proto, path)
    with pytest.raises(WrongTaskError, match="'attention_mask' has a default"):
        primserve.load(path).embed("a")
