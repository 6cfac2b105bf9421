"""A job's storage_options, which are fsspec's, under the names that deltalake has for them."""

import json
from collections.abc import Mapping
from typing import Any

from rowmill._util.files import options_for
from rowmill._util.secrets import reveal
from rowmill.errors import BadJob

_S3 = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "anon": "aws_skip_signature",
    "endpoint_url": "aws_endpoint_url",
    "region_name": "aws_region",
    "requester_pays": "aws_request_payer",
    **{name: name for name in ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")},
}
# They say only how fsspec itself works.
_HARMLESS = ("config_kwargs", "default_block_size", "block_size", "max_concurrency", "project")


def delta_options(url: str, storage_options: Mapping[str, Any]) -> dict[str, str]:
    """Raises BadJob for an option that would be ignored. Azure's have the same names in both."""
    protocol = url.partition("://")[0]
    given = reveal(options_for(protocol, storage_options))
    given = {name: value for name, value in given.items() if name not in _HARMLESS and value is not None}
    if protocol in ("s3", "s3a"):
        given |= given.pop("client_kwargs", {})
        options = {_S3[name]: given.pop(name) for name in given.keys() & _S3}
        if options.get("aws_endpoint_url", "").startswith("http://"):
            options["aws_allow_http"] = True
    elif protocol == "gs":
        options = _google_credentials(given.pop("token", None))
    else:
        options, given = given, {}
    if given:
        remedy = "Leave it out, and set it through the environment variables that deltalake reads."
        raise BadJob(f"storage_options: {min(given)} cannot be passed on for a Delta table. {remedy}")
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in options.items()}


def _google_credentials(token: Any) -> dict[str, Any]:
    if token in (None, "google_default", "cloud"):
        return {}
    if token == "anon":
        return {"google_skip_signature": True}
    return {"google_service_account_key" if isinstance(token, dict) else "google_application_credentials": token}
