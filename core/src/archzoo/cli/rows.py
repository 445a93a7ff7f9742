"""What a row of a prompts file asks for: its prompt, its ids and its own options."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from archzoo.cli.prompt_files import is_conversation, is_token_ids
from archzoo.engine.sampling import STRUCTURES, Sampling
from archzoo.errors import ArchzooError, BadRequest, Unsupported, some

ID_KEYS = ("id", "custom_id")
_PROMPT_KEYS = ("prompt", "text", "messages", "prompt_token_ids")
_GROUPS = (
    *("body", "extra_body", "params", "parameters", "sampling", "sampling_params"),
    *("generation_config", "generation_kwargs", "gen_kwargs", "generate_kwargs"),
    *("generation_args", "generation_params", "inference_config"),
)
"""Objects that hold nothing but options, so that an unknown key there is no mere data."""
_GROUPS_OR_DATA = ("options", "kwargs", "config")
"""Groups if they hold a sampling option. A multiple-choice question has `options` too."""
_ALIASES = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), "max_new_tokens"),
    **dict.fromkeys(("max_gen_toks", "num_predict", "n_predict"), "max_new_tokens"),
    **dict.fromkeys(("stop_sequences", "stop_strings"), "stop"),
    **dict.fromkeys(("chat_template_kwargs", "chat_template_args"), "template_options"),
    "min_tokens": "min_new_tokens",
    "num_return_sequences": "n",
    "repeat_penalty": "repetition_penalty",
    "system_prompt": "system",
}
_SAMPLING = Sampling.model_fields.keys() - {
    "logits_processor",
    "choices",
    "routed_experts",
    "adapter",
}
_OPTIONS_OR_DATA = ("model", "choices")
"""Options only inside a group: data sets have columns of these names."""
_TEMPLATE = (
    *("tools", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("enable_thinking", "reasoning_effort"),
)
_EMPTY: tuple[Any, ...] = ("", [])
_OTHER = (
    "system",
    "template_options",
    "add_special_tokens",
    "do_sample",
    "response_format",
    "tool_choice",
)
_KNOWN = {*_SAMPLING, *_TEMPLATE, *_OTHER}
_NO_EFFECT = (
    *("model", "stream", "stream_options", "user", "metadata", "store", "service_tier"),
    *("priority", "request_id", "prompt_cache_key", "safety_identifier", "use_cache"),
)
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("best_of", "num_beams", "typical_p", "length_penalty"), (1,)),
    "parallel_tool_calls": (True,),
    "modalities": (["text"],),
    "url": ("/v1/chat/completions", "/v1/completions", "/chat/completions", "/completions"),
}
"""Options that are not supported, with the values that ask for nothing."""
_UNSUPPORTED = re.compile(
    r"guided_\w+|structured_outputs|ebnf|functions|function_call"
    r"|logits_processors?|allowed_token_ids|bad_words(_ids)?|suppress_tokens|sequence_bias"
    r"|no_repeat_ngram_size|use_beam_search|penalty_alpha|top_a|mirostat\w*|(eta|epsilon)_cutoff"
    r"|max_length|min_length|eos_token_id|truncate_prompt_tokens|include_stop_str_in_output"
    r"|echo|suffix|prompt_logprobs|prompt_embeds|adapter|lora_(path|request)"
    r"|multi_modal_data|image_data|images?|audios?|videos?"
)
"""Other engines' options and inputs, which must not be taken for a row's data."""


class Row(NamedTuple):
    place: str
    """For messages, such as "prompts.txt, line 3"."""
    prompt: Any
    """As the file has it: a text, token ids or a conversation."""
    ids: dict[str, Any]
    sampling: Sampling
    messages: list[Any] | None = None
    """Set if the prompt goes through the chat template."""
    template_options: Mapping[str, Any] = {}
    add_special_tokens: bool = True
    tool_choice: Any = "auto"


def parse_rows(
    values: Sequence[Sequence[Any]],
    key: str | None,
    sampling: Sampling,
    chat: bool,
    defaults: Mapping[str, Any] | None = None,
) -> list[Row]:
    """`values` are from `read_values`. A row's own options take the place of the command's.

    `defaults` has the command's `system` and `template_options`.
    """
    rows, models = [], set[str]()
    for place, value in values:
        with naming(place):
            prompt, ids, options = value, dict[str, Any](), dict[str, Any]()
            if isinstance(value, dict):
                prompt, ids, options = _split(value, key)
            if model := options.pop("model", None):
                models.add(str(model))
            if len(models) > 1:
                raise BadRequest(f"the rows ask for {some(sorted(models))}; a run has one model")
            rows.append(_row(Row(place, prompt, ids, sampling), options, chat, defaults or {}))
    return rows


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Errors inside name the row."""
    try:
        yield
    except ArchzooError as error:
        message = re.sub(r"\b(prompt|conversation) 0\b", r"the \1", str(error), count=1)
        raise type(error)(f"{place}: {message}") from None


def _split(row: dict[str, Any], key: str | None) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """The prompt, the ids and the options. Any other key is the user's own data."""
    fields = list(_fields(row, key))
    found = [v for name, v, _ in fields if (name == key if key else name in _PROMPT_KEYS)]
    if len(found) != 1:
        nulls = [name for name in ([key] if key else _PROMPT_KEYS) if row.get(name, "") is None]
        if nulls and not found:
            raise BadRequest(f"its {nulls[0]} is null")
        raise BadRequest(f"it has the keys {some(row, 12)}; name the prompt's with --prompt-key")
    ids, options = {}, dict[str, Any]()
    for name, value, is_option in fields:
        option = _ALIASES.get(name, name)
        if name in ID_KEYS and name not in ids:
            ids[name] = value
        elif name == key or name in _PROMPT_KEYS:
            continue
        elif option in _KNOWN or (name in _OPTIONS_OR_DATA and is_option):
            if option in options and options[option] != value:
                raise BadRequest(f"it gives {option} twice: {options[option]!r} and {value!r}")
            options[option] = value
        elif name in _NEUTRAL:
            is_data = name == "url" and not isinstance(row.get("body"), dict)
            if value not in _NEUTRAL[name] and not is_data:
                raise Unsupported(f"{name}={value!r:.60} is not supported; remove it")
        elif value and name not in _NO_EFFECT and (is_option or _UNSUPPORTED.fullmatch(name)):
            raise Unsupported(f"{name} is not supported; remove it")
    return found[0], ids, options


def _fields(
    row: dict[str, Any], key: str | None, in_group: bool = False
) -> Iterator[tuple[str, Any, bool]]:
    """Each key that is not null, its value, and whether it lies in a group of options."""
    for given, value in row.items():
        name = given if given == key else _snake_case(given)
        if isinstance(value, dict) and _is_group(name, value):
            yield from _fields(value, key, True)
        elif value is not None:
            yield name, value, in_group


def _is_group(name: str, value: dict[str, Any]) -> bool:
    inner = (_ALIASES.get(key, key) for key in map(_snake_case, value))
    return name in _GROUPS or (name in _GROUPS_OR_DATA and not _SAMPLING.isdisjoint(inner))


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name.strip()).lower()


def _row(row: Row, options: dict[str, Any], chat: bool, defaults: Mapping[str, Any]) -> Row:
    prompt = row.prompt
    if (
        not (isinstance(prompt, str) or is_token_ids(prompt) or is_conversation(prompt))
        or not prompt
    ):
        raise BadRequest(f"a prompt is a text, token ids or a list of messages, not {prompt!r:.60}")
    for name in "add_special_tokens", "do_sample":
        if not isinstance(options.get(name, True), bool):
            raise BadRequest(f"{name} must be true or false, not {options[name]!r:.60}")
    row = row._replace(sampling=_sampling(row.sampling, options))
    template = options.get("template_options", {})
    if not isinstance(template, dict):
        raise BadRequest(f"the chat template's options must be an object, not {template!r:.60}")
    template = (
        defaults.get("template_options", {})
        | template
        | {name: options[name] for name in _TEMPLATE if options.get(name, "") not in _EMPTY}
    )
    choice = options.get("tool_choice", "auto")
    if choice not in ("auto", "none") and not template.get("tools"):
        raise BadRequest(f"tool_choice={choice!r:.60} needs tools")
    has_own = is_conversation(prompt) and prompt[0].get("role") in ("system", "developer")
    text = options.get("system") or (None if has_own else defaults.get("system"))
    system = [{"role": "system", "content": text}] if text else []
    if chat and isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if is_conversation(prompt):
        if options.get("add_special_tokens"):
            raise BadRequest("a conversation takes its special tokens from the template alone")
        return row._replace(messages=system + prompt, template_options=template, tool_choice=choice)
    if system or template:
        name = "system" if system else next(iter(template))
        raise BadRequest(f"{name} needs the chat template; give messages, or a text and --chat")
    return row._replace(add_special_tokens=options.get("add_special_tokens", True))


def _sampling(command: Sampling, options: dict[str, Any]) -> Sampling:
    own = {name: value for name, value in options.items() if name in _SAMPLING or name == "choices"}
    schema = _schema(options.get("response_format"))
    if schema is not None and own.setdefault("json_schema", schema) != schema:
        raise BadRequest("it gives both json_schema and response_format")
    if own.get("top_k") == -1:  # vLLM's way to keep every token
        own["top_k"] = 0
    if options.get("do_sample") is False:
        own["temperature"] = 0.0
    elif options.get("do_sample"):
        own.setdefault("temperature", command.temperature or 1.0)
    if (replaced := command._structure()) and own.keys() & set(STRUCTURES):
        own.setdefault(replaced, None)
    return Sampling(**command.model_dump(exclude_unset=True) | own) if own else command


def _schema(response_format: object) -> Any:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return schema
    raise Unsupported(f"response_format={response_format!r:.60} is not supported; remove it")
