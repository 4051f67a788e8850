"""Find a model on the Hugging Face hub, and fetch its files into a cache of ours."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from vllm_compat.core import cache, progress
from vllm_compat.core.errors import HarnessError, Stop, Untested, UsageError, suggesting
from vllm_compat.core.files import decode, digest
from vllm_compat.runtime.index import http
from vllm_compat_worker import private_caches
from vllm_compat_worker.private_caches import HUB_SECTION
from . import file_kinds, hub_caches
from .hub_caches import CONFIGS

T = TypeVar("T")
COMMIT_ID = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Commit:
    id: str
    names: tuple[str, ...] = field(repr=False)
    # False where the hub cannot be asked, and `names` are only the files that a cache has.
    is_listed: bool = field(default=True, repr=False)


@dataclass(frozen=True)
class Snapshot:
    """A repository at one commit. vLLM can take the tokenizer and the code from others."""

    repository: str
    commit: Commit
    tokenizer_commit: Commit
    code_commit: Commit

    def file_names(self) -> list[str]:
        """Return the paths of all files at `commit`, fetched or not."""
        names = list(self.commit.names)
        if not (self.commit.is_listed or file_kinds.has_every_shard(names)):
            raise HarnessError(
                f"Cannot list {self.repository!r} on the hub, and its weights are not all cached."
            )
        return names

    def files(self, with_weights: bool) -> dict[str, list[str]]:
        """Return the paths of the files that a release reads, by the commit that each is from."""
        files = {
            commit.id: [
                name
                for name in commit.names
                if file_kinds.is_small(name) and self._commit_of(name).id == commit.id
            ]
            for commit in (self.commit, self.tokenizer_commit, self.code_commit)
        }
        if with_weights:
            files[self.commit.id] += file_kinds.weights_to_fetch(self.file_names())
        return files

    def folder(self, with_weights: bool = False) -> Path:
        """Return a folder of the small files, and of the weights if they are wanted or cached."""
        files = self.files(with_weights)
        if not with_weights:
            cached = hub_caches.file_names(self.repository, self.commit.id)
            files[self.commit.id] += file_kinds.weights_to_fetch(cached)
        return _download(self.repository, files)

    def _commit_of(self, name: str) -> Commit:
        if file_kinds.belongs_to_tokenizer(name):
            return self.tokenizer_commit
        return self.code_commit if name.endswith(".py") else self.commit


def find(
    repository: str,
    revision: str | None = None,
    tokenizer_revision: str | None = None,
    code_revision: str | None = None,
) -> Snapshot:
    """Look the revisions up. As in vLLM, the tokenizer's and the code's default to the model's."""
    revisions = revision, tokenizer_revision or revision, code_revision or revision
    return Snapshot(repository, *(_commit(repository, name or "main") for name in revisions))


def config_file(repository: str) -> Path:
    """Return the config of a model or an adapter. The hub is asked only if no cache has one."""
    if cached := hub_caches.config_file(repository):
        return cached
    commit = _commit(repository, "main")
    names = [name for name in CONFIGS if name in commit.names]
    return _download(repository, {commit.id: names}) / (names or CONFIGS)[0]


def read_weights(repository: str, fetch: Callable[[], T]) -> T:
    """Call `fetch`, which reads from the weight files of a repository whose small files we have."""
    try:
        return _with_retries(fetch)
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        if isinstance(error, _client().errors.GatedRepoError):
            raise Untested(str(_explained(error, repository))) from None
        cause = http.cause_of(error)
        raise HarnessError(f"Cannot read the weights of {repository!r} ({cause}).") from None


@functools.cache
def _commit(repository: str, revision: str) -> Commit:
    """Return the commit that a revision stands for: by the hub, or without it by the caches."""
    client, cached = _client(), None
    ask = functools.partial(
        client.model_info, repository, revision=revision, timeout=http.TIMEOUT[0]
    )
    try:
        client.utils.validate_repo_id(repository)
        cached = _cached_commit(repository, revision)
        if cached and cached.is_listed and cached.id == revision:
            return cached
        info = ask() if cached else _with_retries(ask)
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        if isinstance(error, client.errors.RevisionNotFoundError):
            raise UsageError(f"The model {repository!r} has no revision {revision!r}.") from None
        if cached:
            return cached
        raise _explained(error, repository) from None
    commit = Commit(info.sha, tuple(sorted(file.rfilename for file in info.siblings or ())))
    cache.store("index", f"files-{digest(repository, commit.id)}", commit.names)
    cache.store("index", f"commit-{digest(repository, revision)}", commit.id)
    return commit


def _cached_commit(repository: str, revision: str) -> Commit | None:
    """Return the revision's commit, if the caches have all its small files.

    The user's own cache comes first, since that is what their server loads without the hub.
    """
    refs = (folder / "refs" / revision for folder in hub_caches.folders(repository))
    ids = [revision]
    ids += [decode(ref.read_bytes(), "replace").strip() for ref in refs if os.path.isfile(ref)]
    ids.append(cache.load("index", f"commit-{digest(repository, revision)}") or "")
    for commit in filter(COMMIT_ID.fullmatch, ids):
        cached = hub_caches.file_names(repository, commit)
        listed = cache.load("index", f"files-{digest(repository, commit)}")
        lacking = set(filter(file_kinds.is_small, listed or ())) - set(cached)
        # A server does not fetch a trainer's records, and a model is whole without them.
        if listed and all(
            file_kinds.matches(name, file_kinds.TRAINING_RECORDS) for name in lacking
        ):
            return Commit(commit, tuple(sorted(set(listed) - lacking)))
        if not listed and {"tokenizer_config.json", "adapter_config.json"} & set(cached):
            return Commit(commit, tuple(cached), is_listed=False)
    return None


def _download(repository: str, files: dict[str, list[str]]) -> Path:
    hub_cache = cache.section(HUB_SECTION)
    try:
        with progress.showing(progress.writing(f"downloading {repository}", hub_cache)):
            return _with_retries(lambda: private_caches.download(repository, files, hub_cache))
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        raise _explained(error, repository) from None


def _client() -> Any:
    """Import the hub's client, which is slow, and reads its settings as it is imported."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub.errors
    import huggingface_hub.utils
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    return huggingface_hub


def _with_retries(fetch: Callable[[], T]) -> T:
    return fetch() if _client().constants.HF_HUB_OFFLINE else http.with_retries(fetch)


def _explained(error: Exception, repository: str) -> Stop:
    """Return our error for one of the hub's client."""
    errors = _client().errors
    if isinstance(error, errors.GatedRepoError):
        return UsageError(
            f"The model {repository!r} is gated; accept its terms and log in with `hf auth login`."
        )
    if isinstance(error, errors.HFValidationError):
        return _unknown(repository, "is neither a folder nor a valid hub id")
    if http.status_of(error) in (401, 403, 404):
        problem = "is neither a folder nor a model that the hub gives you access to"
        return _unknown(repository, problem)
    is_partial = any(any(top.glob("snapshots/*/*")) for top in hub_caches.folders(repository))
    ending = ", and only a part of it is in the cache" * is_partial
    return HarnessError(
        f"Cannot fetch {repository!r} from the hub ({http.cause_of(error)}){ending}."
    )


def _unknown(repository: str, problem: str) -> UsageError:
    cached = (path for folder in hub_caches.roots() for path in folder.glob("models--*/snapshots"))
    known = [path.parent.name.removeprefix("models--").replace("--", "/") for path in cached]
    known += [str(path.parent) for path in Path(repository).parent.glob("*/config.json")]
    return suggesting(f"The model {repository!r} {problem}", repository, set(known) - {repository})
