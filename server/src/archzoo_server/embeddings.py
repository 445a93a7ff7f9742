"""/v1/embeddings."""

import asyncio
import base64
from typing import Literal

from archzoo_server.fields import Body, Prompts
from archzoo_server.served import Served
from archzoo_server.wire import ApiError, Json


class EmbeddingRequest(Body):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


async def handle(served: Served, body: Json) -> Json:
    request, model = EmbeddingRequest.parse(body), served.model
    served.check_name(request.model)
    for prompt in request.input:
        served.check_length([prompt], "input")
    vectors = await model.aembed(request.input, adapter=served.adapters[request.model])
    if request.dimensions not in (None, size := vectors.shape[1]):
        raise ApiError(400, f"this model gives {size} dimensions, and no other", "dimensions")

    def whole() -> Json:
        data = []
        for index, row in enumerate(vectors.cpu().numpy().astype("<f4")):
            as_floats = request.encoding_format == "float"
            embedding = row.tolist() if as_floats else base64.b64encode(row.tobytes()).decode()
            data.append({"object": "embedding", "index": index, "embedding": embedding})
        encode = model.tokenizer.encode
        count = sum(
            len(encode(p, verbose=False) if isinstance(p, str) else p) for p in request.input
        )
        usage = {"prompt_tokens": count, "total_tokens": count}
        return {"object": "list", "model": request.model, "data": data, "usage": usage}

    return await asyncio.to_thread(whole)
