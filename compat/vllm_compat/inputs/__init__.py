"""The things under test, as users name them: models, templates, conversations and clients."""
