"""The routes that take texts and images, in a file for each protocol."""

from primserve.api.http.tasks import classify, cohere, completions, openai, tei, tei_status

ROUTERS = (
    openai.router,
    completions.router,
    cohere.router,
    tei.router,
    classify.router,
    tei_status.router,
)
