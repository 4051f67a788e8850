"""The server reads text, and writes it, as the tokenizer that the model was saved with does."""

from collections.abc import Iterator

from vllm_compat.checks.attempt import Attempt
from vllm_compat.checks.change import Change
from vllm_compat.checks.fault import Fault
from vllm_compat.core.files import digest
from vllm_compat.inputs.file_kinds import belongs_to_tokenizer
from vllm_compat.inputs.templates import template_of
from vllm_compat_worker import protocol
from ...answers import Answer, Gap, Held, Note
from ...stage import Stage, Subject
from . import added, samples
from .comparing import DIFFERS, TOKENIZER_FILE, Comparer, Comparison, Weight

SETTINGS = "tokenizer_config.json"
# With this class, every transformers takes tokenizer.json as it is.
PLAIN_CLASS = "PreTrainedTokenizerFast"
NOTICED = {
    "ids": "The model is given other tokens than it was trained on, and answers worse.",
    "text": "Clients get other text than the model wrote.",
    "whole": "A prompt that is sent as plain text begins or ends otherwise than in training.",
}
ONLY_WHITE_SPACE = "Only white space is grouped otherwise, which matters most for code."
# For some model types, transformers chooses the class by config.json, whatever the tokenizer says.
ADVICE = (
    f"Copy the tokenizer's files, without config.json, to a folder of their own, set tokenizer_class "
    f"to {PLAIN_CLASS} there, and pass that as --tokenizer."
)


def run(subject: Subject) -> Iterator[Answer]:
    comparer = Comparer(subject.server)
    yield from added.faults(subject, comparer.saved)
    texts, of_added = samples.seeded_texts(), samples.texts_of_added_tokens(comparer.saved)
    users, is_all = samples.users_texts(subject.cell.conversations)
    if subject.model.as_saved.optional_json("sentence_bert_config.json").get("do_lower_case"):
        texts, of_added = [text.lower() for text in texts], []  # A later stage judges that step.
    ours = [*comparer.compare(texts), *comparer.compare(of_added, is_strict=True)]
    compared = [*ours, *comparer.compare(users)]
    for part in NOTICED:
        if found := [one for one in compared if one.part == part and one.is_finding]:
            yield (fault := _fault(subject, comparer, max(found, key=lambda one: one.weight)))
            if fault.is_error:
                return
    if slight := next((c for c in reversed(compared) if c.part and not c.is_finding), None):
        served, meant = slight.first_differing_pieces
        yield Note(
            f"a few places, under {slight.SERIOUS_SHARE:.0%} of any text that was tried, are split "
            f"otherwise than by {slight.author.name}: {served} in place of {meant}"
        )
    if not is_all:
        yield Gap(f"Only {samples.MAX_USERS_CHARACTERS:,} characters of the messages were read.")
    author = ours[0].author
    agreed = [one.text for one in ours if one.author == author and not one.part]
    yield Held(script=comparer.script(author, agreed))


def _fault(subject: Subject, comparer: Comparer, failing: Comparison) -> Fault[None]:
    found, model = comparer.shrunk(failing), subject.model
    part, served, meant, author = str(found.part), found.served, found.meant, found.author.name
    shown = {
        "ids": f"vLLM reads {found.text!r} as {served['pieces']} (ids {served['ids']}), and "
        f"{author} as {meant['pieces']} (ids {meant['ids']}).",
        "text": f"vLLM writes {served['pieces']} as {served['text']!r}, and {author} as "
        f"{meant['text']!r}.",
        "whole": f"vLLM makes the prompt {found.text!r} the ids {served['whole']}, and {author} "
        f"{meant['whole']}.",
    }
    if part == "ids" and found.loses_words:
        shown[part] += f" It comes back as {served['text']!r}."
    # A chat's template writes its own BOS. And who names another tokenizer means it.
    is_for_chat = part == "whole" and model.kind == "generate" and template_of(model).variants
    is_mild = found.weight is Weight.WHITE_SPACE
    return Fault(
        "tokens.differ",
        (subject.server.author.source, part),
        f"{shown[part]} {ONLY_WHITE_SPACE if is_mild else NOTICED[part]}",
        "warning" if is_mild or is_for_chat or "tokenizer" in model.options else "error",
        "transformers",
        SETTINGS,
        error=DIFFERS,
        script=comparer.script(found.author, [found.text]),
        advice=ADVICE,
        changes=list(_changes(subject, comparer)),
        details={"text": found.text, "served": served, "saved": meant},
    )


def as_plain_file(subject: Subject) -> Change:
    """Return the change after which every transformers reads tokenizer.json, and builds nothing anew."""
    settings = {**subject.model.optional_json(SETTINGS), "tokenizer_class": PLAIN_CLASS}
    summary = f'Set "tokenizer_class": "{PLAIN_CLASS}" in {SETTINGS}'
    # transformers 5 saves a list under a key that earlier ones read as a table.
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        summary += ', and rename "extra_special_tokens" to "additional_special_tokens"'
    return Change(f"{summary}.", files={SETTINGS: settings})


def _changes(subject: Subject, comparer: Comparer) -> Iterator[Change]:
    model, author, server = subject.model, subject.server.author, subject.server
    yield from (Change(options={name: None}) for name in model.options if "tokenizer" in name)
    if author.is_adapter:
        names = [name for name in author.small_files if belongs_to_tokenizer(name)]
        if all(name.endswith((".json", ".txt", ".jinja")) for name in names):
            files = {name: author.small_files[name].read_text("utf-8") for name in names}
            yield Change("Put the adapter's tokenizer files in place of the base's.", files=files)
        return
    plain = as_plain_file(subject)
    if TOKENIZER_FILE in comparer.saved["files"]:
        yield plain
    yield Change(options={"tokenizer_mode": "slow"})
    for writer in comparer.writers_asked[-1:]:
        with Attempt():  # Not every tokenizer has that form.
            text = comparer.call(
                writer, protocol.rebuild_tokenizer_file(server.saved, server.trust)
            )
            summary = f"Save {TOKENIZER_FILE} as {writer.name} builds it, without any dropout. {plain.summary}"
            yield Change(summary, files={**plain.files, TOKENIZER_FILE: text})


STAGE = Stage(
    "tokens",
    run,
    applies=lambda subject: subject.is_served_text,
    is_required=False,
    fixes_warnings=True,
    inputs=lambda subject: digest(subject.cell.conversations),
)
