"""`rillet models`: what the endpoint offers."""

import sys
from typing import Any

import click

from ..display import one_line
from ..options import Options, endpoint_options, flag
from ..reporter import Reporter, open_display


@click.command()
@flag("--json", help="Print each model's whole record as a line of JSON.")
@endpoint_options
def models(**given: Any) -> None:
    """List the server's models: the id, the name, and the status unless it is active."""
    options = Options(**given)
    with options.client() as client, open_display() as display:
        with Reporter(display, options).listening():
            found = client.models.list()
        if not found:
            display.note("The endpoint lists no models.")
        width = max((len(one_line(model.id)) for model in found), default=0)
        for model in found:
            if options.json:
                display.json(model.to_dict())
                continue
            state = model.lifecycle != "active" and model.lifecycle
            name = model.display_name != model.id and model.display_name
            model_id, *rest = (one_line(part or "") for part in (model.id, name, state))
            if sys.stdout.isatty():
                line = "  ".join([model_id.ljust(width), *filter(None, rest)])
            else:
                line = "\t".join([model_id, *rest])
            display.text(line.rstrip() + "\n")
