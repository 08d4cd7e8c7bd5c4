"""Embeds some texts, and finds the one nearest to a question. See docs/how-to/embeddings.md."""

from tritonq import Client

texts = [
    "Preheat the oven before the bread goes in.",
    "The train to Lyon leaves from platform four.",
    "Cats sleep for most of the day.",
]

client = Client()
job = client.submit("embed", {"TEXT": texts})
vectors = job.result(timeout=120)["EMBEDDING"]  # One row of 384 numbers for each text.

(question,) = client.infer("embed", ["Where do I catch my train?"], timeout=120)["EMBEDDING"]
print(texts[(vectors @ question).argmax()])
