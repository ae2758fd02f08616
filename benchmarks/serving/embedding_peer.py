"""OpenAI's embeddings route as a user would write it: FastAPI around an engine of their choice."""

import base64
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import orjson
import typer
import uvicorn
from fastapi import FastAPI, Request, Response

Embedder = Callable[[list[str]], Any]

# Each engine gets its texts sorted by length, in batches of this many, so it pads them little.
_BATCH = 8
_MAX_TOKENS = 256


def _onnxruntime(folder: Path) -> Embedder:
    import onnxruntime
    from tokenizers import Tokenizer

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(
        folder / "model.onnx", providers=["CPUExecutionProvider"]
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(_MAX_TOKENS)

    def embed(texts: list[str]) -> Any:
        tokens = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order, vectors = np.argsort([*map(len, tokens)]), dict[int, Any]()
        for start in range(0, len(order), _BATCH):
            batch = order[start : start + _BATCH]
            ids, mask, types = np.zeros((3, len(batch), len(tokens[batch[-1]])), np.int64)
            for row, index in enumerate(batch):
                ids[row, : len(tokens[index])], mask[row, : len(tokens[index])] = tokens[index], 1
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
            sums = (mask[:, None].astype(np.float32) @ session.run(None, inputs)[0])[:, 0]
            vectors |= zip(batch, sums / np.linalg.norm(sums, axis=1, keepdims=True), strict=True)
        return [vectors[index] for index in range(len(texts))]

    return embed


def _sentence_transformers(folder: Path) -> Embedder:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu")
    return lambda texts: model.encode(texts, batch_size=_BATCH, show_progress_bar=False)


def _fastembed(folder: Path) -> Embedder:
    from fastembed import TextEmbedding

    model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=str(folder))

    def embed(texts: list[str]) -> Any:
        order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        vectors = dict(zip(order, model.embed([texts[i] for i in order], _BATCH), strict=True))
        return [vectors[index] for index in range(len(texts))]

    return embed


def main(
    engine: Literal["onnxruntime", "sentence_transformers", "fastembed"],
    folder: Path,
    port: int = 8000,
) -> None:
    engines = {
        "onnxruntime": _onnxruntime,
        "sentence_transformers": _sentence_transformers,
        "fastembed": _fastembed,
    }
    embed, app = engines[engine](folder), FastAPI()

    @app.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        vectors = embed(orjson.loads(await request.body())["input"])
        data = [
            {"index": index, "embedding": base64.b64encode(vector.astype("<f4")).decode()}
            for index, vector in enumerate(vectors)
        ]
        return Response(orjson.dumps({"data": data}), media_type="application/json")

    app.add_api_route("/v2/health/ready", lambda: {"ready": True})
    uvicorn.run(app, port=port, loop="uvloop", http="httptools", access_log=False)


if __name__ == "__main__":
    typer.run(main)
