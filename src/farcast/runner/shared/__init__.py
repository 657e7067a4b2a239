"""Code that both the client and the runner use. It knows no job folder."""
