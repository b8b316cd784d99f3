"""Views of what ampc did: text, JSON and HTML."""
