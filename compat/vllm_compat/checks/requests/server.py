"""A release's HTTP application in a process of its worker, and the effect of a field on it."""

import functools
import json
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from vllm_compat.checks import blame
from vllm_compat.checks.model.miniature.assembly import lay_out
from vllm_compat.checks.script import Script, folder_code, literal
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Untested
from vllm_compat.core.settings import Settings
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.requests import bodies
from vllm_compat.runtime.index.builds.build import readable
from vllm_compat.runtime.workers import Worker
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import SERVER, Exchange, Json
from vllm_compat_worker.serving.exchanges import changes, without_indexes

EXTRA_BYTES = 8 * 2**30


@dataclass(frozen=True)
class Setup:
    """What `vllm serve` is started with."""

    model: Model
    flags: tuple[str, ...]
    variables: dict[str, str] = field(default_factory=dict)
    template: str | None = None
    # Whether the model is ours, since the user named none for these requests.
    is_stand_in: bool = False

    def with_flags(self, flags: tuple[str, ...]) -> "Setup":
        return replace(self, flags=(*flags, *self.flags))


class Server:
    def __init__(self, worker: Worker, setup: Setup, settings: Settings) -> None:
        """Start the server. Raises `NoVerdict` if it does not start."""
        self.setup, self.environment = setup, worker.environment
        self.release = readable(self.environment.packages["vllm"])
        self._job = worker.start_job(settings.timeout, uses_vllm=True)
        self._unsettled: set[str] = set()
        self._seen: set[tuple[str, frozenset[str]]] = set()
        self.fields = functools.cache(lambda r: self._job.call(protocol.describe_route(SERVER, r)))
        self._send = functools.lru_cache(maxsize=64)(self._post)
        folder, trust = Path(tempfile.mkdtemp(dir=worker.scratch)), settings.trust_remote_code
        flags = [*setup.flags, *["--trust-remote-code"] * trust]
        flags += [f"--chat-template={setup.template}"] if setup.template else []
        self._start = protocol.serve_in_process(folder, setup.model.kind, flags, setup.variables)
        try:
            self._job.call(protocol.limit_memory(EXTRA_BYTES))
            self._files = lay_out(self._job, setup.model.unquantized, folder, trust, "full")
            self._job.call(self._start)
        except Crash as crash:
            blame.rule_out_machine(crash, "cpu")
            raise Untested(
                f"The server of vLLM {self.release} does not start for {setup.model.name} ({crash})."
            ) from None

    @functools.cached_property
    def switches(self) -> list[str]:
        return self._job.call(protocol.switches_of_server())

    def send(self, route: str, body: Json) -> Exchange:
        """Raises `Crash` if the server hangs or dies."""
        return self._send(route, json.dumps(body))

    def _post(self, route: str, text: str) -> Exchange:
        exchange = self._job.call(protocol.post_json(SERVER, route, json.loads(text)))
        if exchange["error"] and exchange["logged"]:
            blame.rule_out_machine(Crash.from_json(exchange["logged"]), "cpu")
        return exchange

    def difference(self, route: str, body: Json, other: Json) -> Json:
        """Return what the engine or the client gets otherwise for `body` than for `other`."""
        found = changes(first := self.send(route, body), self.send(route, other))
        # What differs between two equal requests would make every field seem to have an effect.
        if found and (key := (route, frozenset(map(without_indexes, found)))) not in self._seen:
            self._seen.add(key)
            self._unsettled.update(
                map(without_indexes, changes(first, self._post(route, json.dumps(body))))
            )
        return {
            path: v for path, v in found.items() if without_indexes(path) not in self._unsettled
        }

    def effect(self, route: str, body: Json, path: bodies.Path) -> Json:
        rest = bodies.without(body, path, keeps_holder=True)
        is_taken = not self.send(route, rest)["error"]
        return self.difference(route, body, rest if is_taken else bodies.without(body, path))

    def script(self, route: str, body: Json) -> Script:
        """Return a script that starts this server, and has the `answer` to this `body`."""
        script, files = Script.in_environment(self.environment), self._files
        script.places[files.folder] = "folder"
        script.add("folder = new_folder()")
        if files.model.folder:
            script.add(f"link_files({folder_code(files.model, with_weights=False)}, folder, {{}})")
        if files.has_generated_tokenizer:
            script.add(
                script.call(protocol.generate_tokenizer(files.folder, not files.model.folder))
            )
        return script.add(
            '(folder / "config.json").unlink(missing_ok=True)',
            f'(folder / "config.json").write_text(json.dumps({literal(files.config)}))',
            script.call(self._start),
            f"route, body = {route!r}, {literal(body)}",
            "answer = post_json(server, route, body)",
            'print(answer["status"], answer["reply"])',
        )
