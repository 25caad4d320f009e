"""Renders the demo page and the API documentation. Neither loads a resource from another host."""

import json
import secrets
import shlex
from collections.abc import Mapping
from typing import Any

from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader

from clozekit.schemas.predictions import InputSchema

_DEMO_TOP_K = 5
_CONSTRAINT_FORMATS = {
    "minimum": "at least {:,g}",
    "maximum": "at most {:,g}",
    "maxLength": "at most {:,} characters",
    "maxItems": "at most {:,} items",
}
_environment = Environment(loader=PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True)


def render_demo_page(
    task_name: str,
    input_schema: type[InputSchema],
    example_row: Mapping[str, Any],
    render_expression: str,
    server_top_k: int | None,
    explains: bool | None,
) -> HTMLResponse:
    """`explains` is the initial state of the explanation checkbox, or None to omit it."""
    # The schema does not require `text` if `tokens` can replace it, but the page has no field for `tokens`.
    required_names = {"text"} | {name for name, field in input_schema.model_fields.items() if field.is_required()}
    return _render_page(
        "try.html",
        task_name=task_name,
        example_row=example_row,
        required_names=required_names,
        render_expression=render_expression,
        top_k=None if server_top_k else _DEMO_TOP_K,
        explains=explains,
    )


def render_docs_page(document: Mapping[str, Any], base_url: str) -> HTMLResponse:
    """Render the routes and schemas of the OpenAPI `document`."""

    def format_curl_command(path: str, body_schema: Mapping[str, Any]) -> str:
        (example,) = document["components"]["schemas"][_format_type(body_schema)]["examples"]
        return shlex.join(["curl", base_url.rstrip("/") + path, "--json", json.dumps(example, ensure_ascii=False)])

    return _render_page("docs.html", document=document, format_type=_format_type, format_command=format_curl_command)


def _format_type(schema: Mapping[str, Any]) -> str:
    """Describe a JSON schema on one line, such as `string or array of (string or TextInput)`."""
    if "$ref" in schema:
        return str(schema["$ref"].rpartition("/")[2])
    if members := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(map(_format_type, members))
    name = str(schema.get("type", "any"))
    if "items" in schema:
        item_type = _format_type(schema["items"])
        name += f" of ({item_type})" if " " in item_type else f" of {item_type}"
    constraints = [template.format(schema[key]) for key, template in _CONSTRAINT_FORMATS.items() if key in schema]
    return f"{name} [{', '.join(constraints)}]" if constraints else name


def _render_page(template_name: str, **variables: Any) -> HTMLResponse:
    nonce = secrets.token_urlsafe()
    policy = f"default-src 'none'; connect-src 'self'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'"
    page = _environment.get_template(template_name).render(nonce=nonce, **variables)
    return HTMLResponse(page, headers={"Content-Security-Policy": policy})
