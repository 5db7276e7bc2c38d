"""`install()`, for a process that `ebbtide run` did not start."""

from ebbtide import _arguments, _driver, _library, _native, _session
from ebbtide._messages import say, say_once

# The settings that an earlier call chose, which a later one may repeat.
_accepted: dict[str, str | None] = {}


def install(
    limit: int | str | None = None, spill: int | str | None = None, pool: str | None = None
) -> None:
    """Manages the frameworks' memory from here on, and says on standard error what that covers.

    The arguments are the options of `ebbtide run`. Call it before any framework uses the GPU.
    A later call, or one under `ebbtide run`, only applies `limit`.
    """
    _library.load()
    limit = None if limit is None else _arguments.size_text("limit", limit)
    spill = None if spill is None else _arguments.size_text("spill", spill)
    pool = None if pool is None else _arguments.pool_mode(pool)

    hooked, disabled, _, _ = _library.settings()
    if disabled:
        return
    if not _driver.is_installed():
        say_once("there is no NVIDIA driver here, so nothing is managed")
        return
    _configure(pool, spill, hooked)
    if limit is not None:
        _native.set_limit(None, limit)
    if _session.is_started():
        return
    # Under `ebbtide run` too, since `python -I` and the like pass over our sitecustomize.
    _session.start()
    outcomes = _session.attach_imported()
    if not hooked:
        _report(outcomes)


def _configure(pool: str | None, spill: str | None, hooked: bool) -> None:
    given = {"pool": pool, "spill": spill}
    changes = [name for name, value in given.items() if value not in (None, _accepted.get(name))]
    if not changes:
        return
    if not hooked and not _session.is_started() and _native.configure(pool, spill):
        _accepted.update(given)
        return
    advice = "`ebbtide run` decides that" if hooked else "restart Python and call it first"
    say_once(f"install() came too late to set {' and '.join(changes)}: {advice}")


def _report(outcomes: dict[str, str | None]) -> None:
    managed = [title for title, missed in outcomes.items() if missed is None]
    awaited = _session.awaited()
    parts = [_listed(managed)] if managed else []
    if awaited:
        parts.append(f"{_listed(awaited)} once imported")
    if parts:
        say(f"managing {'; '.join(parts)} (pool: {_library.settings().pool})")
    for title, missed in outcomes.items():
        if missed is not None:
            say(f"{title}: {missed}")


def _listed(titles: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(titles[:-1]), titles[-1]]))
