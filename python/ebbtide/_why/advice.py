"""Works out why a request failed, and what would let the program finish.

Wrong advice is worse than none: a remedy is given only if the figures leave room for it to work.
"""

from typing import Any

from ebbtide._why import account, frames, spare, wording
from ebbtide._why.budget import Budget
from ebbtide._why.causes import NO_GRAD, FailedRun
from ebbtide._why.roles import ROLES, Census
from ebbtide._why.roots import Roots
from ebbtide._why.spare import Spare, Step
from ebbtide._why.usage import Usage

# Of the time that is left. Beside a busy thread, to walk all libraries would take it all.
_LIBRARY_SHARE = 0.5
_UNCHECKED = "There was no time to check whether a library keeps that memory too."


def advise(
    failure: dict[str, Any], errors: list[BaseException], census: Census, budget: Budget
) -> None:
    """Fills in the cause and the remedies. `errors` is as for `Usage`."""
    roots = Roots(errors[0], budget.pace)
    usage = Usage(errors, roots.own_namespaces, budget)
    found = spare.find(failure["card"], roots, usage, budget)
    needed_bytes = max(failure["asked_bytes"] - failure["free_bytes"], 1)
    roles = account.card_of(failure["account"], failure["card"]).get("roles") or {}
    is_torchs = roles and failure["asked_by"]["library"] not in ("CuPy", "Numba", "JAX")
    ways = _from_roles(failure, roles, census, usage, found) if is_torchs else []
    needed_bytes = max(needed_bytes, failure.get("to_come_bytes", 0) - failure["free_bytes"])
    if failure.get("cause"):
        # Nobody knows how much more the step will ask for, so a little room would not be enough.
        live_bytes = sum(roles[f"{role}_bytes"] for role in (*ROLES, "other"))
        needed_bytes = max(needed_bytes, live_bytes // 4)
    if steps := _plan(failure, found, needed_bytes, roots, usage, budget):
        if any(step.action == "detach" for step in steps):
            # They pile up with each step, so neither smaller steps nor more room would do.
            failure["spill_bytes"], ways = None, [way for way in ways if way == [NO_GRAD]]
        failure["cause"] = None
        ways.insert(0, _qualified(steps))
    failure["remedies"] = [
        {
            "text": " and ".join(step.text for step in way),
            "steps": [{"action": step.action, "name": step.name} for step in way],
        }
        for way in ways
    ]


def _plan(
    failure: dict[str, Any], found: Spare, nbytes: int, roots: Roots, usage: Usage, budget: Budget
) -> list[Step]:
    """Steps that free that much though libraries keep what they keep. It says if that matters."""
    if not found.plan(nbytes):
        return []
    kept, finished = spare.kept_by_libraries(found, roots, usage, budget.part(_LIBRARY_SHARE))
    if not (steps := found.plan(nbytes, without=kept)):
        largest = max(kept, key=lambda address: found.blocks[address].size_bytes)
        holder = wording.describe(*wording.classify(kept[largest]), arrays=1, shown_bytes=0)
        sentence = f"Memory that your code no longer needs is also kept by {holder.text}."
        failure["advice"] = [*failure["advice"], sentence]
    elif not finished:
        failure["advice"] = [*failure["advice"], _UNCHECKED]
    return steps


def _qualified(steps: list[Step]) -> list[Step]:
    text, actions = steps[-1].text, {step.action for step in steps}
    if actions <= {"delete", "recover", "leave_except"}:
        text += " first"
    if "delete" in actions and frames.shell() is not None:
        text += " (unless a later cell needs it)"
    return [*steps[:-1], steps[-1]._replace(text=text)]


def _from_roles(
    failure: dict[str, Any], roles: dict[str, Any], census: Census, usage: Usage, found: Spare
) -> list[list[Step]]:
    """Also sets the failure's cause and what is to come, and rules out a spill of unknown size."""
    if usage.is_moving_a_model():
        on_host = sum(each.size_bytes for each in census.parameters.values() if each.card == -1)
        failure["to_come_bytes"] = max(on_host - failure["asked_bytes"], 0)
        return []
    run = FailedRun(failure, roles, census, usage, found)
    failure["to_come_bytes"] = run.to_come_bytes
    if diagnosis := run.whatever_the_batch():
        failure["cause"], ways = diagnosis
    elif diagnosis := run.in_this_pass():
        # The pass has not ended, so no size for `--spill` is known to be enough.
        (failure["cause"], ways), failure["spill_bytes"] = diagnosis, None
    else:
        return []
    return ways
