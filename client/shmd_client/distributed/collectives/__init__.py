"""Operations that every rank of a group takes part in."""
