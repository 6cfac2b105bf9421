def conversation(row, answer, source):
    """A record for fine-tuning. A row that has no answer has None as its output, and says why in its error."""
    messages = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": answer["output"]}]
    return {
        "id": f"{source}-{row['id']}",
        "messages": messages,
        "usable": answer["error"] is None and answer["finish_reason"] == "stop",
    }
