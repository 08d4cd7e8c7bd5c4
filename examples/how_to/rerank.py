"""Orders passages by how well each answers one query. See docs/how-to/reranking.md."""

from tritonq import Client

query = "Why do leaves turn yellow in autumn?"
passages = [
    "Yellow paint covers best over a white primer.",
    "In autumn, trees break down the green chlorophyll in their leaves, and yellow pigments show.",
    "The autumn term begins in September.",
]

result = Client().infer("rerank", {"PASSAGE": passages}, shared={"QUERY": query}, timeout=120)
scores = result["SCORE"].ravel()
for row in scores.argsort()[::-1]:
    print(f"{scores[row]:6.2f}  {passages[row]}")
