"""Operations: check the arguments, pick a kernel."""
