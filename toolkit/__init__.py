"""What any plugin may use, built in or not. It is public, and holds no component."""
