"""Builds the request and response bodies of /predict for a task, and describes why a request body is invalid."""

from collections.abc import Mapping, Sequence
from types import GenericAlias
from typing import Annotated, Any

from pydantic import ConfigDict, Discriminator, Field, StrictBool, Tag, create_model

from clozekit.schemas.predictions import Argument, ExplanationOutput, Id, OutputSchema

_UNION_TAGS = ("dict", "list", "str", Argument.__name__)  # pydantic adds them to an error's location
_MAX_TOP_K = 20  # each candidate for a mask repeats the text, so this bounds the size of a response
_MAX_REPORTED_ERRORS, _MAX_KEY_LENGTH = 3, 40
_PROMPT_FIELDS = {
    "prompt": (str | None, Field(None, description="Text to prepend, such as 'query: '. Overrides --prompt.")),
    "prompt_name": (str | None, Field(None, max_length=256, description="The name of one of the model's prompts.")),
}


def build_request_schema(input_schema: Any, example_row: Mapping[str, Any], max_rows: int, accepts_prompt: bool) -> Any:
    """Return a model whose `inputs` is a row or a list of rows. A row that requires only `text` may be a string."""
    row_type: Any = Annotated[input_schema, Tag("dict")]
    item_type, expected = input_schema, "an object"
    fields = input_schema.model_fields
    if "text" in fields and not any(field.is_required() for name, field in fields.items() if name != "text"):
        row_type |= Annotated[str, Tag("str")]
        item_type, expected = _discriminate_by_type(row_type, "expected a string or an object"), "a string, an object"
    list_type: Any = Annotated[GenericAlias(list, item_type), Field(min_length=1, max_length=max_rows), Tag("list")]
    inputs_type = _discriminate_by_type(row_type | list_type, f"expected {expected} or a list of them")
    config = ConfigDict(extra="forbid", json_schema_extra={"examples": [{"inputs": [dict(example_row)]}]})
    top_k_type: Any = Annotated[int, Field(strict=True, ge=1, le=_MAX_TOP_K)] | None
    top_k = Field(None, description="The number of candidates for each class, answer or mask. Overrides --top-k.")
    explain = Field(None, description="For a class or a score: add each word's attribution. Overrides --explain.")
    options: dict[str, Any] = {"top_k": (top_k_type, top_k), "explain": (StrictBool | None, explain)}
    options |= _PROMPT_FIELDS if accepts_prompt else {}
    return create_model("Inputs", __config__=config, inputs=inputs_type, **options)


def _discriminate_by_type(union: Any, error_message: str) -> Any:
    """Select the member of `union` by the value's type, so that validation errors refer to that member only."""
    return Annotated[union, Discriminator(_get_type_name, custom_error_type="type", custom_error_message=error_message)]


def _get_type_name(value: object) -> str:
    return type(value).__name__


def build_response_schema(output_schema: type[OutputSchema], is_explainable: bool) -> Any:
    bases = (ExplanationOutput, output_schema) if is_explainable else output_schema
    list_type: Any = GenericAlias(list, create_model("Result", __base__=bases, id=(Id, None)))
    return create_model("Results", results=list_type)


def format_validation_errors(errors: Sequence[Mapping[str, Any]]) -> str:
    # A relation argument is a string or an object, and fails validation as both. Only the object's error is useful.
    relevant_errors = [error for error in errors if (error["loc"][-1], error["type"]) != ("str", "string_type")]
    return " ".join(map(_format_error, relevant_errors[:_MAX_REPORTED_ERRORS]))


def _format_error(error: Mapping[str, Any]) -> str:
    if error["type"] == "json_invalid":
        return f"The body is not JSON at character {error['loc'][-1] + 1:,}: {error['ctx']['error']}."
    location = ".".join(str(key)[:_MAX_KEY_LENGTH] for key in error["loc"] if key not in _UNION_TAGS)
    return f"{location}: {error['msg']}."
