// epilogue(fold of terms(inputs) over the folded axes), for several folds at once.
//
// The rows of `terms` are [kept_rows][folded_rows]. Its columns are folded too (across.cl) or kept (down.cl).
// A task folds `rows_each` rows of `span` columns. Where one result takes several tasks, their
// partial results go to the rows [part][kept_rows] of `epilogue`, for another pass to fold.
//
// terms_FOLDS(X) expands to X(number, type, operation, identity) for each fold.

typedef struct { long kept_rows, folded_rows, columns, rows_each, row_parts, span, spans, kept_each; } Sizes;

#define TERM(i, T, FOLD, identity) , &term##i
