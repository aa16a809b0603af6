"""The demo's storefront: a static site on a second origin, built on the page script."""
