"""The `turnout` command, with a router that raises `KeyError` for the request whose id is `trigger-bug`."""

from router import Router
from streams.cli.main import main

original_make_decision = Router.make_decision


def make_decision_or_raise(self, request, *arguments, **options):
    if request["id"] == "trigger-bug":
        raise KeyError(request["prompt"])
    return original_make_decision(self, request, *arguments, **options)


if __name__ == "__main__":
    Router.make_decision = make_decision_or_raise
    main()
