"""Between text and token ids: tokenizers, chat templates, tools, grammars and streamed text."""
