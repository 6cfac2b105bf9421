"""The job's fields by the task that they serve, for `--help` and docs/job.md."""

from rowmill.job.section import Section

OTHER = "Other fields"

_GROUPS = {
    "What to run": "input output model mode prompt system input_column output_column",
    "How text is generated": "sampling",
    "Chats, structured answers and tools": (
        "messages chat continue_final_message output_schema reasoning tools tool_choice token_details"
    ),
    "Labels and cascades": "choices cascade",
    "Images and audio": "image_column audio_column language image_access",
    "Embeddings, reranking, tabular models and raw requests": "truncate query tensors body_column ignore_fields",
    "Filters, steps and metrics": "where steps select metrics",
    "Reading the input": "input_schema input_options allow_empty",
    "Writing the output": "output_options formatter formatter_options payload_log",
    "Checking the input and the output": "checks",
    "The engine or server": "engine engine_options revision url api_key_env api_key_block headers",
    "Cost and rate limits": "batch input_price output_price max_cost concurrency requests_per_minute tokens_per_minute",
    "Timeouts and retries": "request_timeout max_attempts outage_timeout",
    "Stored answers, buckets and scratch space": "store storage_options scratch flush_every chunk_rows",
    "A Ray cluster": "cluster",
}


def fields_by_task(job: type[Section]) -> dict[str, list[str]]:
    """The names of the top-level fields under each title. One that no group names is under OTHER."""
    groups = {title: names.split() for title, names in _GROUPS.items()}
    grouped = {name for names in groups.values() for name in names}
    others = [name for name in job.model_fields if name not in grouped]
    return groups | ({OTHER: others} if others else {})
