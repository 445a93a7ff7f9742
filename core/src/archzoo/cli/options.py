"""Arguments that several commands share, as annotations: `device: options.Device = "auto"`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def _option(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, show_default=False)


Source = Annotated[str, Argument(metavar="MODEL", help="A folder, a weights file or a hub id.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]

Revision = Annotated[str | None, _option("REV", "A branch, tag or commit on the Hub.")]
Subfolder = Annotated[str | None, _option("DIR", "Where the checkpoint lies inside MODEL.")]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Let the checkpoint's own tokenizer code run.")
]
Plugin = Annotated[str | None, _option("NAME", "The plugin to use where several claim the model.")]
Adapter = Annotated[str | None, _option("SOURCE", "A LoRA adapter: a folder or a hub id.")]
Draft = Annotated[
    str | None, _option("MODEL", "To speculate: ngram, mtp, a draft or a smaller model.")
]
DraftTokens = Annotated[int, Option(metavar="N", help="The most proposals in a round.")]

Device = Annotated[str, _option("NAME", "auto, cpu, cuda or cuda:N.")]
Dtype = Annotated[str, _option("NAME", "auto, float32, bfloat16 or float16.")]
Backend = Annotated[str, _option("NAME", "auto, triton, flashinfer or torch.")]
Quantize = Annotated[str | None, _option("NAME", "fp8, int8, int4, mxfp4 or nvfp4, on loading.")]
ActivationDtype = Annotated[str, _option("NAME", "auto, or fp8 with FP8 weights.")]
KvCacheDtype = Annotated[str, _option("NAME", "auto or fp8.")]
Deterministic = Annotated[
    bool, Option("--deterministic", help="The same bits whatever else is in the batch.")
]
MaxLength = Annotated[int | None, _option("N", "The longest sequence, in tokens.")]
CacheTokens = Annotated[int | None, _option("N", "The size of the KV cache, in tokens.")]
CacheFraction = Annotated[
    float, Option(metavar="F", help="The share of the GPU's free memory for the KV cache.")
]
MaxSequences = Annotated[int, Option(metavar="N", help="The most sequences that run at once.")]
MaxBatchTokens = Annotated[int | None, _option("N", "The most tokens in one step.")]
TensorParallel = Annotated[int, _option("N", "Split each layer among N ranks.")]
PipelineParallel = Annotated[int, _option("N", "Split the blocks into N stages.")]

MaxNewTokens = Annotated[int, Option(metavar="N", help="The most tokens to generate.")]
Temperature = Annotated[float | None, _option("T", "0 is greedy.")]
TopK = Annotated[int | None, _option("K", "Sample among the K likeliest tokens.")]
TopP = Annotated[float | None, _option("P", "Sample among the likeliest tokens that add up to P.")]
MinP = Annotated[float | None, _option("P", "Drop tokens under P times the likeliest's chance.")]
RepetitionPenalty = Annotated[float | None, _option("R", "Above 1 discourages repeated tokens.")]
Seed = Annotated[int | None, _option("N", "Makes sampling repeatable.")]

JsonSchema = Annotated[str | None, _option("SCHEMA", "Answer in JSON that fits: a file, or {...}.")]
Regex = Annotated[str | None, _option("PATTERN", "Answer with a full match of this.")]
Choice = Annotated[list[str] | None, _option("TEXT", "Answer with one of these. Repeat it.")]
Grammar = Annotated[Path | None, _option("FILE", "Answer in this Lark grammar.")]
System = Annotated[str | None, _option("TEXT", "A system message.")]
TemplateOption = Annotated[
    list[str] | None,
    _option("KEY=VALUE", "For the chat template, such as enable_thinking=false. Can be repeated."),
]
