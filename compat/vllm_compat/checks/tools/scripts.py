"""Reproductions that send one turn through the release's server, as the check did."""

from vllm_compat.checks.script import Script, assertion, literal
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import SERVER
from .faults import WHOLE, Exchange, ReplyFault
from .trial import Trial


def error_of(fault: ReplyFault) -> str:
    """Return the line with which the fault's reproduction ends."""
    if fault.crash:
        return fault.crash.summary
    return f"AssertionError: the reply differs from what the model wrote ({fault.evidence.aspect})"


def for_fault(trial: Trial, fault: ReplyFault, *, is_fix: bool = False) -> Script:
    """Return a script that repeats the fault's exchange.

    With `is_fix`, the trial has other parsers than those that showed the fault.
    """
    exchange = fault.evidence
    script = _with_model(trial, exchange)
    script.texts["template.jinja"] = trial.setup.template
    start = trial.subject.server.start_call(trial.setup)
    sending = protocol.send_turn(SERVER, exchange.request, exchange.written, exchange.chunk)
    script.add(
        'template = (PACKED / "template.jinja").read_bytes().decode()',
        f"request = {literal(exchange.request)}",
        f"written = {literal(exchange.written)}",
        script.call(protocol.open_scripted_server()),
    )
    script.add(
        script.call(start, template="template"),
        f"reply = {script.call(sending, request='request', written='written')}",
        ending_in=None if is_fix else fault.crash,
    )
    script.add("differences = reply_differences(request, written, reply)", "print(differences)")
    if exchange.aspect == "next-turn":
        again = protocol.send_turn(SERVER, exchange.request, exchange.written, WHOLE)
        sent = script.call(again, request="next_turn_request(request, reply)", written="written")
        script.add(f"reply = {sent}", 'print(reply["error"])')
        return script.add(assertion('not reply["error"]', error_of(fault)))
    aspects = {exchange.aspect, "error", "no-call"} if is_fix else {exchange.aspect}
    return script.add(
        assertion(f"differences.keys().isdisjoint({sorted(aspects)})", error_of(fault))
    )


def _with_model(trial: Trial, exchange: Exchange) -> Script:
    laid_out, tokenizer = trial.subject.model_folder, trial.tokenizer
    script = Script.in_environment(trial.subject.server.worker.environment)
    script.places[tokenizer.folder] = "folder"
    if tokenizer.design or laid_out is None:
        assert tokenizer.design is not None
        design = tokenizer.design.copy()
        if not exchange.case.tool_choice:  # A grammar may have the model write other words.
            design["words"] = [word for word in design["words"] if word in exchange.written["text"]]
        generating = protocol.generate_marked_model(tokenizer.folder, design)
        return script.add("folder = new_folder()", script.call(generating))
    script.copies = {f"model/{name}": path for name, path in laid_out.model.small_files.items()}
    return script.add(
        'folder = new_folder(BESIDE / "model")',
        f'(folder / "config.json").write_text(json.dumps({literal(laid_out.config)}))',
    )
