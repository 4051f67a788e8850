"""The containers of Kubernetes manifests, in any kind of resource."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from .documents import Node
from .launches import Container, Host
from .words import Variable, Variables, Word

# A variable of the container, or what an operator such as KServe fills in.
REFERENCE = r"\$\$|\$\((?P<name>[\w.-]+)\)|\{\{ ?\.[^{}]*\}\}"
CARD_LABEL = "nvidia.com/gpu.product"
ConfigMaps = dict[str, Node]


def containers_in(documents: list[Node]) -> Iterator[Container]:
    nodes = [node for document in documents for node in document.walk()]
    maps = {n["metadata"]["name"].text: n["data"] for n in nodes if n["kind"].text == "ConfigMap"}
    for pod in nodes:
        for container in [*pod["containers"].items(), *pod["initContainers"].items()]:
            variables = _variables(container, maps)
            count = container["resources"]["limits"]["nvidia.com/gpu"].text
            host = Host(
                container.file.source.folder,
                container["image"].word,
                dict(_mounts(pod, container, maps)),
                container["workingDir"].text or "/",
                int(count) if re.fullmatch(r"\d{1,4}", count) else None,
                pod["nodeSelector"][CARD_LABEL].text or None,
            )
            command, arguments = (
                [_filled(word, variables) for word in container[key].words()]
                for key in ("command", "args")
            )
            yield Container(host, command or None, arguments, variables)


def _filled(word: Word, variables: Variables) -> Word:
    def value(found: re.Match[str]) -> Word:
        if found[0] == "$$":
            return word.group(found).part(1)
        if (name := found["name"]) in variables:
            return variables[name].value
        return word.group(found).unknown(f"${name}" if name and name.isupper() else None)

    return word.replacing(REFERENCE, value)


def _variables(container: Node, maps: ConfigMaps) -> Variables:
    variables: Variables = {}
    for entry in container["envFrom"].items():
        if (data := maps.get(entry["configMapRef"]["name"].text)) and not entry["prefix"]:
            variables |= {k.text: Variable(k, v.word or k.saying("")) for k, v in data.pairs()}
    for entry in container["env"].items():
        if name := entry["name"].word:
            key = entry["valueFrom"]["configMapKeyRef"]
            source = maps.get(key["name"].text)
            given = entry["value"] if source is None else source[key["key"].text]
            other = name.unknown(f"${name.text}") if entry["valueFrom"] else name.saying("")
            variables[name.text] = Variable(name, _filled(given.word or other, variables))
    return variables


def _mounts(pod: Node, container: Node, maps: ConfigMaps) -> Iterator[tuple[str, Path | Word]]:
    """Yield the path and text of each mounted file whose ConfigMap the manifests hold."""
    volumes = {
        volume["name"].text: volume["configMap"]["name"].text for volume in pod["volumes"].items()
    }
    for mount in container["volumeMounts"].items():
        data, path = maps.get(volumes.get(mount["name"].text) or "\0"), mount["mountPath"].text
        for key, value in data.pairs() if data else ():
            if value.word and mount["subPath"].text in ("", key.text):
                yield path if mount["subPath"] else posixpath.join(path, key.text), value.word
