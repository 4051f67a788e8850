"""Every request that the host can make of the worker, and its answer.

A declaration's name is that of a function in `probes/`. Calling the declaration makes a `Call`,
which the host sends to a job, or writes into a reproduction. Only the standard library is imported.
"""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypedDict, TypeVar

if TYPE_CHECKING:
    from typing import ParamSpec

    P = ParamSpec("P")

Answer = TypeVar("Answer")
Json = dict[str, Any]
Tokens = list[int]
# vLLM and its libraries stay on this machine, and the engine stays where its errors show.
SETTINGS = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
# In place of a worker's device, and followed by a `Card` as JSON.
REHEARSAL = "rehearsal"
# The two entry points of the server: `vllm serve`, and `python -m` with this module.
SERVE, MODULE = "serve", "vllm.entrypoints.openai.api_server"
# The marker of a project's tests that run on each release.
EACH_VLLM = "each_vllm"
# Marks a config that is made of the defaults of the release's own class, or of a relative's.
STAND_IN_CONFIG = "_is_stand_in"
# Where a miniature keeps its weights as they were before its experts were made alike.
DISTINCT = "model.distinct"
# Words take the sign before them, and punctuation runs on into line breaks, as in most vocabularies.
# Few have a token for more than three signs, and one such as `"}}]` trips parsers that work in use.
WORD = r"(?:[^\s\w]|[_ ])?[^\W\d_]+|\d| ?(?:[^\s\w]|_){1,3}\n*|\s*\n|\s"


@dataclass(frozen=True)
class Kept:
    """An object that stays in the job's process. The host passes this in its place."""

    name: str


LLM, TOKENIZER, HANDLER = Kept("llm"), Kept("tokenizer"), Kept("handler")
SERVER = Kept("server")


@dataclass(frozen=True)
class Call(Generic[Answer]):
    """One request. With `keeps`, the result stays in the job, and the answer is None."""

    module: str
    function: str
    arguments: Json
    keeps: Kept | None = None


def probe(
    module: str, keeps: Kept | None = None
) -> Callable[[Callable[P, Answer]], Callable[P, Call[Answer]]]:
    """Declare a function of `probes/<module>.py`."""

    def declare(function: Callable[P, Answer]) -> Callable[P, Call[Answer]]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def make_call(*args: P.args, **kwargs: P.kwargs) -> Call[Answer]:
            return Call(module, function.__name__, signature.bind(*args, **kwargs).arguments, keeps)

        return make_call

    return declare


def implements(
    declared: Callable[P, Call[Answer]],
) -> Callable[[Callable[P, Answer]], Callable[P, Answer]]:
    """Make the type checker hold a function to its declaration."""
    return lambda function: function


def encode(message: Json) -> bytes:
    """JSON, with tags for the two other types. No key in a user's file starts with NUL."""

    def tag(value: Path | Kept | Call[Any]) -> Json:
        if isinstance(value, Call):
            return vars(value)
        return {"\0kept": value.name} if isinstance(value, Kept) else {"\0path": str(value)}

    return json.dumps(message, default=tag).encode()


def decode(line: bytes) -> Any:
    def untag(value: Json) -> Any:
        if "\0path" in value:
            return Path(value["\0path"])
        return Kept(value["\0kept"]) if "\0kept" in value else value

    return json.loads(line, object_hook=untag)


class TestRun(TypedDict):
    """How pytest is started for a project."""

    root: Path
    cwd: Path
    arguments: list[str]
    options: Json  # The values of the host's options.
    only: list[Path]  # If any, the only files that have marked tests.
    sites: list[Path]


class Ended(TypedDict):
    """How a test, or the collection of a file, ended. With `asks`, the test waits for an answer."""

    outcome: str
    text: str
    crash: Json | None
    xfail: str | None
    sections: list[tuple[str, str]]
    is_spent: bool  # Whether an engine has left its state in the process.
    asks: Json | None


class Collection(TypedDict):
    tests: list[tuple[str, int, list[str]]]  # Each marked test's node id, line and markers.
    files: dict[str, Ended]  # By node id, what failed or was skipped as a whole.
    unmarked: list[str]
    is_open: bool  # Whether the session waits for tests to run.


class Card(TypedDict):
    """A GPU that is described to a release."""

    name: str
    capability: list[int]
    memory: int  # In bytes, as CUDA reports it.
    processors: int


class Release(TypedDict):
    options: list[str]
    pooler_fields: list[str]
    architectures: list[str]


class Generation(TypedDict):
    tokens: Tokens
    # For each step, the likeliest tokens and their log-probabilities.
    candidates: list[Tokens]
    values: list[list[float]]


class Vocabulary(TypedDict):
    tokens: list[tuple[int, str]]
    roles: dict[str, str]
    template: str


class Reference(TypedDict):
    """How transformers loads the model that gives the right answers."""

    folder: Path
    model_class: str
    dtype: str
    trust: bool
    untied: bool
    adapter: Path | None


class WrittenConfig(TypedDict):
    config: Json
    defaults: Json
    unreadable: Json | None  # The crash, if transformers cannot read it.


class TokenizerFacts(TypedDict):
    template: Any
    falls_back_to_default: bool
    bos: int | None
    eos: int | None
    added: dict[str, int]


class Prompt(TypedDict):
    text: str
    first_ids: Tokens


class Reading(TypedDict):
    """What one tokenizer makes of one text. None is what it cannot say."""

    ids: Tokens
    whole: Tokens | None  # With the tokens that it puts around a prompt, such as BOS.
    pieces: list[str]
    text: str | None  # What `ids` turn back into, if none of them is special.


class SavedTokenizer(TypedDict):
    """What a checkpoint's tokenizer files say, with no transformers in between."""

    files: list[str]  # Those that can be read by themselves.
    special: list[str]
    ordinary: list[str]  # The added tokens that are not special.
    listed_only: dict[str, int]  # Added tokens that the settings list, and tokenizer.json lacks.
    disputes_ends: bool  # Whether the settings ask for another BOS or EOS than tokenizer.json adds.


class ServedChat(TypedDict):
    """What the engine is given for a chat request."""

    ids: Tokens
    text: str
    stops: Tokens
    stop_texts: list[str]
    size: int  # How many tokens the tokenizer has.


class Trained(TypedDict):
    """A conversation with its last answer, as a trainer gives it to the model."""

    ids: Tokens
    text: str
    prompt: str | None  # The part of `text` before the answer, where that is known.
    ending: str  # What follows the answer's own words.
    ending_ids: Tokens
    ending_token: int | None  # The first added token in there.


class SentenceModel(TypedDict):
    """What sentence-transformers makes of a model's files."""

    max_length: int | None
    prompts: dict[str, str]
    default_prompt: str | None
    pools_prompt: bool
    dimensions: int | None
    similarity: str
    activation: str  # A cross-encoder's, as the path of its class.


class ToolCall(TypedDict):
    name: str
    arguments: Json


class Turn(TypedDict):
    """What a model means to say. Any part may be empty."""

    reasoning: str
    text: str
    calls: list[ToolCall]


class Written(TypedDict):
    """A turn in the model's own format."""

    text: str
    thinking: str  # The start of `text` that thinks, with its markers.
    turn: Turn


class Reply(TypedDict):
    """What the client gets. The chunks of a stream are joined."""

    error: str | None
    content: str
    reasoning: str
    reasoning_field: str | None
    calls: list[Json]  # As the client would send them back.
    finish_reason: str | None
    # What the server did with the request, if it reached the engine.
    prompt_end: str | None
    skips_special_tokens: bool
    # What the model wrote, which a grammar may reshape. None if it forbids the model's format.
    text: str | None
    logged: Json | None  # The last exception that it logged.


class Exchange(TypedDict):
    """One request over HTTP, and what came of it."""

    status: int
    reply: Any  # Its JSON. A stream is a list of its events.
    error: str | None  # What the server says, if it fails the request or breaks off its stream.
    engine: list[Json]  # What the engine was given, where that can be seen.
    logged: Json | None  # The last exception that the server logged.


class TokenizerDesign(TypedDict):
    markers: list[str]
    special: list[str]
    stops: list[str]
    words: list[str]  # Each becomes one token.


class FlagFacts(TypedDict):
    dest: str
    takes: int | None  # How many values at most. None for any number.
    choices: list[str]
    help: str
    is_deprecated: bool
    is_of_engine: bool
    keys: list[str]  # Those of the JSON object that it takes, where they are declared.


class Parsed(TypedDict):
    error: str | None
    is_about_files: bool  # Whether a file or a module is missing, as it may be only here.
    said: list[str]  # The warnings.
    values: Json


class MediaRequest(TypedDict):
    """A prompt with generated images or sounds."""

    kind: str  # "image" or "audio".
    count: int
    rate: int  # Samples a second.
    text: str
    decoder_prompt: Tokens  # Only for an encoder-decoder model.
    length: int  # In tokens, with the placeholders.
    is_templated: bool  # Whether the model's own template gave the text.
    is_chat: bool  # Then vLLM's chat route renders the prompt.


class MediaAnswer(TypedDict):
    prompt: Tokens
    generation: Generation


class MediaExpectation(TypedDict):
    prompt: Tokens
    placeholders: list[int]  # How many transformers has, and how many vLLM has.
    sees_ahead: bool  # Whether an item's tokens may attend to later ones.
    values: list[list[float]]  # For as many steps as can be scored.
    gap: float  # From vLLM's. Infinite if the placeholders differ.


class Misfit(TypedDict):
    """A setting in one of a model's files, and the value that would fit the other files."""

    file: str
    keys: list[str]
    found: Any
    wanted: Any


# fmt: off
@probe("engine")
def describe_release() -> Release: ...
@probe("engine")
def read_engine_config(folder: Path) -> None: ...
@probe("engine")
def served_dtype(folder: Path, trust: bool) -> str | None: ...
@probe("engine", keeps=LLM)
def start_engine(folder: Path, architecture: str, options: Json) -> Any: ...
@probe("engine")
def attach_adapter(llm: Any, adapter: Path) -> None: ...
@probe("engine")
def describe_engine(llm: Any) -> Json: ...
@probe("engine")
def tokens_past(llm: Any, rows: int) -> Vocabulary: ...
@probe("engine")
def generate(llm: Any, prompts: list[Tokens], sampling: Json) -> list[Generation]: ...
@probe("engine")
def submit_generation(llm: Any, prompt: Tokens) -> None: ...
@probe("engine")
def finish_requests(llm: Any) -> None: ...

@probe("long_context")
def own_length(folder: Path, options: Json) -> int: ...
@probe("long_context")
def generate_long(llm: Any, prompts: list[Tokens], sampling: Json, stride: int, chunk: int) -> Json: ...
@probe("reference")
def long_log_probabilities(
    reference: Reference, prompts: list[Tokens], answers: list[Generation], stride: int
) -> list[Any]: ...
@probe("pooling")
def pool(llm: Any, prompts: list[Tokens], tasks: list[str]) -> list[Json]: ...
@probe("pooling")
def embed_texts(llm: Any, texts: list[str], dimensions: int | None) -> list[Json]: ...
@probe("pooling")
def score_pairs(llm: Any, pairs: list[list[str]]) -> list[Json]: ...
@probe("pooling")
def describe_requests(llm: Any) -> tuple[list[str], list[str]]: ...
@probe("pooling")
def send_request(llm: Any, prompt: Tokens, task: str, params: Json | None) -> Any: ...

@probe("miniature")
def default_config(architecture: str, overrides: Json) -> Json | None: ...
@probe("tokenizer")
def generate_tokenizer(folder: Path, with_template: bool) -> None: ...
@probe("miniature")
def write_config(folder: Path, config: Json, size: str, trust: bool, is_for_gpu: bool) -> WrittenConfig: ...
@probe("miniature")
def find_class(config: Json, trust: bool) -> str | None: ...
@probe("miniature")
def count_parameters(folder: Path, model_class: str, trust: bool) -> int: ...
@probe("miniature")
def add_weights(folder: Path, model_class: str, trust: bool, untied: bool) -> None: ...
@probe("miniature")
def rename_tensors(folder: Path, changes: Json) -> None: ...
@probe("miniature")
def make_experts_alike(folder: Path, count: int) -> None: ...
@probe("adapters")
def add_adapter(folder: Path, model_class: str, trust: bool, design: Json) -> None: ...
@probe("adapters")
def try_merge(folder: Path, into: Path, model_class: str, trust: bool) -> None: ...

@probe("reference")
def loading_report(reference: Reference) -> dict[str, list[str]]: ...
@probe("reference")
def log_probabilities(reference: Reference, prompts: list[Tokens], answers: list[Generation]) -> list[Any]: ...
@probe("reference")
def model_outputs(reference: Reference, folder: Path, inputs: list[Json], states: bool) -> list[Any]: ...
@probe("reference")
def joins_pairs(folder: Path, trust: bool) -> bool: ...

@probe("processors")
def generate_processor(folder: Path, trust: bool, with_tokenizer: bool) -> None: ...
@probe("processors")
def join_towers(config: Json) -> Json: ...
@probe("processors")
def open_processor(folder: Path, trust: bool) -> None: ...
@probe("processors")
def find_misfits(folder: Path, trust: bool) -> list[Misfit]: ...
@probe("processors")
def unstated_scaling(folder: Path, trust: bool) -> list[Misfit]: ...
@probe("processors")
def mend_misfits(folder: Path, misfits: list[Misfit]) -> None: ...
@probe("media")
def send_media(llm: Any, requests: list[MediaRequest], sampling: Json) -> list[MediaAnswer]: ...
@probe("media_reference")
def media_taken(model_class: str, kinds: list[str]) -> list[str]: ...
@probe("media_reference")
def media_requests(folder: Path, trust: bool, most: dict[str, int], with_template: bool) -> list[MediaRequest]: ...
@probe("media_reference")
def placeholder_ids(folder: Path, trust: bool, requests: list[MediaRequest]) -> dict[str, int]: ...
@probe("media_reference")
def unstated_sections(reference: Reference) -> list[int] | None: ...
@probe("media_reference")
def media_log_probabilities(
    reference: Reference, folder: Path, requests: list[MediaRequest], answers: list[MediaAnswer], is_causal: bool
) -> list[MediaExpectation]: ...

@probe("full_size")
def load_at_full_size(folder: Path, options: Json, adapter: Path | None) -> Json: ...
@probe("full_size")
def layer_settings(folder: Path, options: Json) -> Json: ...
@probe("rehearsal")
def rehearse(folder: Path, options: Json, variables: dict[str, str], rank: int, draft: Path | None) -> Json: ...
@probe("rehearsal")
def load_for_card(folder: Path, options: Json) -> Json: ...
@probe("expected")
def expected_tensors(folder: Path, config: Json, trust: bool) -> Json | None: ...
@probe("configs")
def read_config(folder: Path, trust: bool) -> Json: ...
@probe("configs")
def find_lost_keys(folder: Path, trust: bool, older: Json) -> list[Json]: ...

@probe("chat", keeps=TOKENIZER)
def open_tokenizer(folder: Path, trust: bool) -> Any: ...
@probe("chat")
def describe_tokenizer(tokenizer: Any) -> TokenizerFacts: ...
@probe("chat")
def tokenize(tokenizer: Any, text: str) -> Tokens: ...
@probe("chat")
def render_with_transformers(tokenizer: Any, request: Json, template: str | None) -> Prompt: ...
@probe("chat")
def limit_memory(extra_bytes: int) -> None: ...
@probe("chat_server", keeps=HANDLER)
def open_chat_handler(folder: Path, options: Json, adapter: Path | None) -> Any: ...
@probe("chat_server")
def render_as_server(handler: Any, request: Json, template: str | None, content_format: str) -> Prompt: ...
@probe("chat_server")
def read_as_served(handler: Any, texts: list[str], with_text: bool) -> list[Reading]: ...
@probe("chat_server")
def served_vocabulary(handler: Any, tokens: list[str]) -> tuple[int, dict[str, int | None]]: ...
@probe("chat_server")
def served_sampling(handler: Any, fields: Json) -> Json: ...
@probe("chat_server")
def served_chat(handler: Any, request: Json, template: str | None) -> ServedChat: ...
@probe("saved_tokenizer")
def describe_saved_tokenizer(folder: Path) -> SavedTokenizer: ...
@probe("saved_tokenizer")
def read_with_file(folder: Path, name: str, texts: list[str]) -> list[Reading]: ...
@probe("saved_tokenizer")
def read_with_transformers(folder: Path, trust: bool, is_fast: bool, texts: list[str]) -> list[Reading]: ...
@probe("saved_tokenizer")
def rebuild_tokenizer_file(folder: Path, trust: bool) -> str: ...
@probe("libraries")
def import_library(modules: list[str]) -> None: ...
@probe("trainers")
def find_llamafactory_template(folder: Path, trust: bool) -> str | None: ...
@probe("trainers")
def encode_as_trained(
    folder: Path, trust: bool, training: Json, requests: list[Json], answers: list[str]
) -> list[Trained | None]: ...
@probe("sentences")
def draw_dense_weights(folder: Path, path: str) -> None: ...
@probe("sentences")
def describe_sentence_model(folder: Path, trust: bool, scores_pairs: bool) -> SentenceModel: ...
@probe("sentences")
def encode_sentences(
    folder: Path, trust: bool, dtype: str, texts: list[str], prompt: str, dimensions: int | None
) -> list[Json]: ...
@probe("sentences")
def score_sentences(folder: Path, trust: bool, dtype: str, pairs: list[list[str]]) -> list[Json]: ...
@probe("tokenizer")
def generate_marked_model(folder: Path, design: TokenizerDesign) -> None: ...
@probe("server_command")
def describe_flags(entry: str) -> dict[str, FlagFacts] | None: ...
@probe("server_command")
def describe_defaults(entry: str) -> Json: ...
@probe("server_command")
def parse_server_command(entry: str, words: list[str], files: Json, validate: bool) -> Parsed: ...
@probe("server_command")
def configure_server(entry: str, words: list[str], files: Json) -> Parsed: ...
@probe("server_command")
def read_variable(name: str, value: str | None) -> Json: ...
@probe("round_trip", keeps=SERVER)
def open_scripted_server() -> Any: ...
@probe("round_trip")
def describe_parsers() -> Json: ...
@probe("round_trip")
def parser_strings() -> list[str]: ...
@probe("round_trip")
def start_scripted_server(server: Any, folder: Path, template: str, flags: list[str]) -> None: ...
@probe("round_trip")
def send_turn(server: Any, request: Json, written: Written, chunk: int | None) -> Reply: ...
@probe("http_requests", keeps=SERVER)
def serve_in_process(folder: Path, kind: str, flags: list[str], variables: dict[str, str]) -> Any: ...
@probe("http_requests")
def switches_of_server() -> list[str]: ...
@probe("http_requests")
def describe_route(server: Any, route: str) -> Json: ...
@probe("http_requests")
def post_json(server: Any, route: str, body: Json) -> Exchange: ...

@probe("exporting")
def make_adapter(folder: Path, model_class: str, trust: bool, settings: Json) -> None: ...
@probe("exporting")
def merge_with_llamafactory(folder: Path, template: str, trust: bool) -> None: ...
@probe("client_process")
def run_client(
    python: str, device: str, folder: Path, program: Path, arguments: list[Any] | None, variables: dict[str, str], cwd: Path
) -> Json: ...
@probe("project_tests")
def start_tests(run: TestRun, scratch: Path, device: str) -> Collection: ...
@probe("project_tests")
def run_test(name: str, following: str | None) -> Ended | None: ...
@probe("project_tests")
def resume() -> Ended | None: ...
@probe("project_tests")
def finish_tests() -> None: ...
@probe("cuda")
def describe_build() -> tuple[str | None, list[str]]: ...
# fmt: on
