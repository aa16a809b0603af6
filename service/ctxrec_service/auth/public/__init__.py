"""Access from browsers and apps: what a `public` key may do, user tokens and the page script."""
