"""One line for each check, and a count at the end."""

import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

# A name, and a function that returns its figures or raises.
Check = tuple[str, Callable[[], str]]


class CheckError(Exception):
    pass


def require(holds: object, message: str) -> None:
    if not holds:
        raise CheckError(message)


def _run(check: Check) -> bool:
    name, action = check
    try:
        print(f"ok    {name}: {action()}\n", end="", flush=True)
    except CheckError as error:
        print(f"FAIL  {name}: {error}\n", end="", flush=True)
    except Exception:
        print(f"FAIL  {name}: {traceback.format_exc()}", end="", flush=True)
    else:
        return True
    return False


def run_checks(checks: Iterable[Check], jobs: int = 1) -> int:
    """Returns the exit status. With one job, `checks` advances only between checks."""
    with ThreadPoolExecutor(jobs) as pool:
        results = list(pool.map(_run, checks) if jobs > 1 else map(_run, checks))
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed")
    return 0 if results and all(results) else 1
