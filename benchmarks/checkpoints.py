"""Real checkpoints against sentence-transformers and transformers, from texts and image files.

    python -m benchmarks.checkpoints [NAME...] [--images FILE...] [--cache FOLDER]

Prints the largest difference in any value of an embedding, or in any logit, and fails above the
tolerance. The libraries' results are kept in the cache, if one is given.
"""

import argparse
import io
import sys
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import snapshot_download
from PIL import Image

import primserve
from benchmarks.report import header, row
from primserve.formats.checkpoint import TASK_FILES, WEIGHT_FILES

TOLERANCE = 2e-4

TEXTS = [
    "Hi",
    "The ferry was late again, so we walked along the harbour and bought bread.",
    "What a dull, overlong film; even the music couldn't save it.",
    "Über den Fluß führt eine alte Brücke, à côté d'un café très fréquenté.",
    "Вчера вечером в городе выпал первый снег.",
    "今天下午图书馆提前关门了。駅まで歩いて十分かかります。",
    "وصل القطار إلى المحطة في الصباح الباكر",
    "बाज़ार में आज बहुत भीड़ थी। 오늘은 날씨가 좋네요.",
    "  def f(x):\n\treturn x ** 2  # 🙂 <pad> [SEP] ",
]
QUERY = "When did the boat arrive?"


class Case(NamedTuple):
    repository: str
    task: str
    # A long text is cut to the model's limit, unless it is made to this many tokens.
    long_tokens: int = 0


CASES = [
    Case("sentence-transformers/all-MiniLM-L6-v2", "embed"),
    Case("sentence-transformers/all-mpnet-base-v2", "embed"),
    Case("intfloat/e5-small-v2", "embed"),
    Case("cross-encoder/ms-marco-MiniLM-L6-v2", "rerank"),
    Case("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "classify"),
    Case("FacebookAI/xlm-roberta-base", "embed"),
    Case("answerdotai/ModernBERT-base", "embed", 4000),
    Case("google/vit-base-patch16-224", "images"),
    Case("microsoft/resnet-50", "images"),
]


def _texts(case: Case, folder: Path) -> list[str]:
    from tokenizers import Tokenizer

    long = " ".join(f"{number}. {TEXTS[number % len(TEXTS)]}" for number in range(200))
    if case.long_tokens:
        offsets = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(long).offsets
        long = long[: offsets[case.long_tokens - 1][0]]
    return [*TEXTS, long]


def _photographs() -> list[bytes]:
    """The two JPEG files that come with scikit-learn, and PNG files made from them."""
    from sklearn.datasets import load_sample_images

    files = [Path(name).read_bytes() for name in load_sample_images().filenames]
    for data, mode in zip(files[:2], ("P", "L"), strict=True):
        Image.open(io.BytesIO(data)).rotate(90, expand=True).convert(mode).save(
            png := io.BytesIO(), "PNG"
        )
        files.append(png.getvalue())
    return files


def _by_label(results: Iterable[Iterable[tuple[str, float]]]) -> Any:
    return np.array([[score for _, score in sorted(each)] for each in results])


def _expected(task: str, folder: str, inputs: list[Any]) -> Any:
    import torch
    import transformers
    from sentence_transformers import CrossEncoder, SentenceTransformer

    if task == "embed":
        return SentenceTransformer(folder).encode(inputs, batch_size=1)
    if task == "rerank":
        pairs = [(QUERY, each) for each in inputs]
        return CrossEncoder(folder).predict(pairs, batch_size=1, activation_fn=torch.nn.Identity())
    if task == "classify":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        batches = [tokenizer(each, truncation=True, return_tensors="pt") for each in inputs]
    else:
        model = transformers.AutoModelForImageClassification.from_pretrained(folder)
        processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
        images = [transformers.image_utils.load_image(Image.open(io.BytesIO(x))) for x in inputs]
        batches = [processor(each, return_tensors="pt") for each in images]
    with torch.no_grad():
        logits = torch.cat([model(**each).logits for each in batches]).tolist()
    return _by_label([zip(model.config.id2label.values(), each, strict=True) for each in logits])


def _found(task: str, folder: str, inputs: list[Any]) -> Any:
    model = primserve.load(folder)
    if task == "embed":
        return model.embed(inputs, truncate=True)
    if task == "rerank":
        return model.rerank(QUERY, inputs, raw_scores=True, truncate=True)
    results: Any = model.classify(inputs, raw_scores=True, truncate=True)
    return _by_label([(label["label"], label["score"]) for label in each] for each in results)


def _cached(file: Path | None, compute: Callable[[], Any]) -> Any:
    if file and file.exists():
        return np.load(file)
    values = compute()
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(file, values)
    return values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names of the models to run")
    parser.add_argument("--images", nargs="*", type=Path, default=[], help="further image files")
    parser.add_argument("--cache", type=Path)
    options = parser.parse_args()
    print(header("Model", "Compared", "Inputs", "Largest difference"))
    passed = True
    for case in CASES:
        name = case.repository.partition("/")[2]
        if options.names and not any(part in name for part in options.names):
            continue
        folder = snapshot_download(case.repository, allow_patterns=[*TASK_FILES, *WEIGHT_FILES])
        inputs: list[Any] = (
            [*_photographs(), *map(Path.read_bytes, options.images)]
            if case.task == "images"
            else _texts(case, Path(folder))
        )
        digest = zlib.crc32(repr(inputs).encode())
        file = options.cache and options.cache / f"{name}-{digest}.npy"
        expected = _cached(file, partial(_expected, case.task, folder, inputs))
        difference = np.abs(_found(case.task, folder, inputs) - expected).max()
        compared = "embeddings" if case.task == "embed" else "logits"
        print(row(name, compared, len(inputs), f"{difference:.0e}"), flush=True)
        passed &= bool(difference <= TOLERANCE)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
