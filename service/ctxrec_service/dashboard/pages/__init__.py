"""One module per page. Its `get_template_data` feeds the template of the same name."""
