from transformers import pipeline

tagger = pipeline("token-classification", "dslim/bert-base-NER", aggregation_strategy="first")


def find(frame):
    found = tagger(frame["text"].tolist(), batch_size=len(frame))
    return [[{"name": one["word"], "kind": one["entity_group"], "score": one["score"]} for one in row] for row in found]
