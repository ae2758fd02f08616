"""Our preparation of inputs, and our entities, against transformers' on the same folder."""

import numpy as np
import pytest
import transformers

import primserve
from primserve.tasks.images import ImagePreparer
from primserve.tasks.text import TextPreparer
from tests.checkpoints import VOCABULARY, write_checkpoint, write_json
from tests.support import assert_close
from tests.tasks.support import noise, words

CLASSES = ["ViT", "Beit", "Bit", "CLIP", "ConvNext", "DeiT", "EfficientNet", "Siglip"]
CLASSES += ["MobileNetV1", "MobileNetV2", "MobileViT"]


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("settings", [{}, {"size": 45, "crop_size": 52, "resample": 2}], ids=len)
def test_images(tmp_path, name, settings):
    file = {"feature_extractor_type": f"{name}FeatureExtractor"} | settings
    write_json(tmp_path / "preprocessor_config.json", file)
    oracle = getattr(transformers, f"{name}ImageProcessorPil").from_pretrained(tmp_path)
    for image in (noise(301, 200), noise(31, 47)):
        expected = oracle(image, return_tensors="np")["pixel_values"][0]
        assert_close(ImagePreparer(tmp_path).example(image, "it").values, expected)


@pytest.mark.parametrize("name", ["Bert", "MPNet"])
@pytest.mark.parametrize("settings", [{}, {"do_lower_case": False}, {"strip_accents": False}])
def test_a_bare_vocabulary(tmp_path, name, settings):
    tokens = [*VOCABULARY, "<s>", "</s>", "<pad>", "<mask>", "é", "A"]
    (tmp_path / "vocab.txt").write_text("\n".join(tokens), encoding="utf-8")
    write_json(
        tmp_path / "tokenizer_config.json", {"tokenizer_class": f"{name}Tokenizer"} | settings
    )
    write_json(tmp_path / "added_tokens.json", {"a.b": len(tokens)})
    oracle = getattr(transformers, f"{name}Tokenizer").from_pretrained(tmp_path)
    pair = ["A cat's É 世界 a.b", f"the {oracle.mask_token} dog\0s"]
    preparer, expected = (
        TextPreparer.load(tmp_path, 64, False),
        oracle(*pair, return_token_type_ids=True),
    )
    found = preparer.example(preparer.encode(pair, None), None, "it").values
    assert found.tolist() == [expected["input_ids"], expected["token_type_ids"]]


@pytest.mark.parametrize("name", ["BertTokenizer", "PreTrainedTokenizerFast"])
def test_settings_that_disagree_with_the_tokenizers_file(tmp_path, name):
    settings = {"tokenizer_class": name, "do_lower_case": False}
    write_json(write_checkpoint(tmp_path) / "tokenizer_config.json", settings)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)("A cat", "The dog")
    preparer = TextPreparer.load(tmp_path, 64, False)
    ids, _ = preparer.example(preparer.encode(["A cat", "The dog"], None), None, "it").values
    assert ids.tolist() == expected["input_ids"]


def test_entities(tmp_path):
    labels = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    write_checkpoint(tmp_path, "BertForTokenClassification", labels=labels)
    oracle = transformers.pipeline(
        "token-classification", str(tmp_path), aggregation_strategy="first"
    )
    texts = [f"Bob's {words(count)} cats, in Oslo" for count in (1, 9, 30)]
    for found, expected in zip(
        primserve.load(tmp_path).classify(texts), oracle(texts), strict=True
    ):
        places = [(each["entity_group"], each["start"], each["end"]) for each in expected]
        assert [(each["label"], each["start"], each["end"]) for each in found] == places
        assert_close(*(np.float32([each["score"] for each in one]) for one in (found, expected)))
