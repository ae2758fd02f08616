"""Text from a decoder: prompts and chat templates, the steps of the model, and sampling."""
