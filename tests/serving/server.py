"""Run as a program: makes the calls that a test lists on saved models, in a process of its own.

Its arguments are a pickle of (path, method, arguments, options) for each call, the pickle to write, and "hide" if
importing a framework should fail as it does where none is installed.
"""

import pickle
import sys
from importlib.machinery import PathFinder
from pathlib import Path

FRAMEWORKS = {"torch", "tensorflow", "keras"}


class FinderWithoutFrameworks(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in FRAMEWORKS else super().find_spec(name, path, target)


def serve(calls):
    import karush as ks

    answers = []
    for path, method, arguments, options in calls:
        try:
            answers.append(getattr(ks.load(path), method)(*arguments, **options))
        except ks.PluginError as error:
            answers.append(str(error))
    return {"answers": answers, "imported": FRAMEWORKS & set(sys.modules), "available": ks.available("backend")}


if __name__ == "__main__":
    request, reply, mode = sys.argv[1:]
    if mode == "hide":
        sys.meta_path[sys.meta_path.index(PathFinder)] = FinderWithoutFrameworks
    Path(reply).write_bytes(pickle.dumps(serve(pickle.loads(Path(request).read_bytes()))))  # noqa: S301
