"""Between text and token ids: tokenizers, chat templates, streamed text and files of records."""
