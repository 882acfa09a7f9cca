"""The OpenAPI document, and the check of query parameters against it."""

from collections import Counter
from typing import Any

from fastapi import FastAPI, Request
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from hubscore.app.api.errors import PROBLEM_MEDIA_TYPE
from hubscore.app.api.long_polling import NOT_MODIFIED
from hubscore.app.api.table_responses import MEDIA_TYPES
from hubscore.app.service.job_results import TableScope, build_job_links, get_table_definitions
from hubscore.engine.jobs.kind import DerivedTableSpec
from hubscore.engine.jobs.registry import KINDS
from hubscore.schemas.base import StrictModel
from hubscore.schemas.errors import InvalidInputError, ProblemDocument
from hubscore.schemas.hubs import HubUpdate
from hubscore.schemas.jobs import RetentionOptions
from hubscore.schemas.options import JOB_OPTION_MODELS
from hubscore.schemas.pushes import PushManifest
from hubscore.schemas.responses import TablePageResponse
from hubscore.schemas.tokens import TokenRequest

_REF_TEMPLATE = "#/components/schemas/{model}"
_FILE_SCHEMA = {"type": "string", "format": "binary"}
_FILTERS_PARAMETER = {
    "name": "filters",
    "in": "query",
    "description": "Any column, repeated for several values, with .not to negate, or with .min or .max for a range.",
    "schema": {"type": "object", "additionalProperties": {"type": "string"}},
}
_ANALYSIS_PATH = "/v1/hubs/{hub}/analyses/{name}"


def _build_ref(model: type) -> dict[str, str]:
    return {"$ref": _REF_TEMPLATE.format(model=model.__name__)}


def describe_json_body(model: type, example: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"content": {"application/json": {"schema": _build_ref(model), "example": example}}}}


def describe_job_body(**extra_properties: Any) -> dict[str, Any]:
    """Describe the request body of a job, or with `extra_properties` that of an analysis."""
    schemas = [model.model_json_schema(ref_template=_REF_TEMPLATE) for model in JOB_OPTION_MODELS]
    examples = {}
    for schema in schemas:
        kind = schema["properties"]["kind"]["default"]
        for number, value in enumerate(schema.pop("examples", [{"kind": kind}]), 1):
            examples[f"{kind} {number}".removesuffix(" 1")] = {"value": value}
        del schema["$defs"]
        schema.update(required=["kind"], properties={**schema["properties"], **extra_properties})
    content = {"schema": {"oneOf": schemas}, "examples": examples}
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


def describe_upload_body(example: str | None = None) -> dict[str, Any]:
    """Describe a body that is one file in any format, or multipart. Without `example`, it must be multipart."""
    files = {"type": "object", "properties": {"file": {"type": "array", "items": _FILE_SCHEMA}}}
    content = {
        "text/csv": {"schema": {"type": "string"}, "example": example},
        "application/octet-stream": {"schema": _FILE_SCHEMA},
        "application/json": {"schema": {"type": "array", "items": {"type": "object"}}},
    }
    multipart = {"multipart/form-data": {"schema": files}}
    return {"requestBody": {"required": True, "content": content | multipart if example else multipart}}


def describe_table_route(*options: type[StrictModel]) -> dict[str, Any]:
    """Describe a table route, which accepts column filters and the fields of `options`."""
    properties = {name: schema for model in options for name, schema in model.model_json_schema()["properties"].items()}
    parameters = [{"name": name, "in": "query", "schema": schema} for name, schema in properties.items()]
    content: dict[str, Any] = {media: {"schema": _FILE_SCHEMA} for media in MEDIA_TYPES.values()}
    content["application/json"] = {"schema": _build_ref(TablePageResponse)}
    responses = {"200": {"description": "The rows.", "content": content}, "304": NOT_MODIFIED}
    return {"parameters": [*parameters, *describe_filters({})["parameters"]], "responses": responses}


def describe_filters(example: dict[str, str]) -> dict[str, Any]:
    """Describe column filters as parameters. Without an `example`, even an empty one, Swagger UI generates one."""
    return {"parameters": [{**_FILTERS_PARAMETER, "example": example}]}


def describe_result_route(name: str) -> dict[str, Any]:
    """Describe the route of the result table `name`, which several job kinds may declare."""
    tables = {kind: get_table_definitions(kind)[name] for kind in KINDS if name in get_table_definitions(kind)}
    kinds_by_description: dict[str, list[str]] = {}
    for kind, table in tables.items():
        kinds_by_description.setdefault(table.description, []).append(kind)
    description = "\n\n".join(f"{text} For {', '.join(kinds)} jobs." for text, kinds in kinds_by_description.items())
    options = (table.options for table in tables.values() if isinstance(table, DerivedTableSpec))
    return {**describe_table_route(TableScope, *options), "description": description}


def build_openapi_document(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(title=app.title, version=app.version, description=app.description, routes=app.routes)
    models = (HubUpdate, PushManifest, TokenRequest, RetentionOptions, TablePageResponse, ProblemDocument)
    _, model_schemas = models_json_schema(
        [(model, "validation") for model in (*models, *JOB_OPTION_MODELS)], ref_template=_REF_TEMPLATE
    )
    schemas = {**model_schemas["$defs"], **document["components"]["schemas"]}
    document["components"] = {
        "schemas": {name: schema for name, schema in schemas.items() if not name.endswith("ValidationError")},
        "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
    }
    document["security"] = [{"token": []}, {}]
    problem_content = {PROBLEM_MEDIA_TYPE: {"schema": _build_ref(ProblemDocument)}}
    error_response = {"description": "A problem document.", "content": problem_content}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            if path.startswith(_ANALYSIS_PATH) and method != "put":
                _set_example_analysis(operation, path.removeprefix(_ANALYSIS_PATH).strip("/"))
            for parameter in operation.get("parameters", ()):
                if examples := parameter["schema"].pop("examples", None):
                    parameter["example"] = examples[0]  # Swagger UI prefills only from this field
            operation["responses"].pop("422", None)
            operation["responses"].update({"4XX": error_response, "503": error_response})
    return document


def _set_example_analysis(operation: dict[str, Any], link_name: str) -> None:
    """Use as the example a demo analysis that has `link_name`. The demo has one per job kind, named after the kind."""
    kind = next((kind for kind in KINDS if link_name in build_job_links("", kind)), next(iter(KINDS)))
    for parameter in operation["parameters"]:
        if (parameter["in"], parameter["name"]) == ("path", "name"):
            parameter["schema"]["examples"] = [kind]


async def reject_unknown_parameters(request: Request) -> None:
    """Reject undeclared query parameters and repeated scalar ones. Table routes validate their column filters."""
    operations = request.app.openapi()["paths"][request.scope["route"].path_format]
    declared = {p["name"]: p for p in operations[request.method.lower()].get("parameters", ()) if p["in"] == "query"}
    for name, count in Counter(name for name, _ in request.query_params.multi_items()).items():
        if name not in declared and "filters" not in declared:
            expected = ", ".join(declared) or "none"
            raise InvalidInputError(f"unknown parameter {name[:80]!r}; this route takes {expected}")
        if count > 1 and name in declared and declared[name]["schema"].get("type") != "array":
            raise InvalidInputError(f"{name} is given more than once, but takes one value")
