// A few rows times a panel [terms][PANEL], in each of the orders in which torch's attention adds the terms up.
// The product of two half-precision values is exact in float32, so it makes no difference which are fused.

#define PANEL_VECTORS 4
#define PANEL (PANEL_VECTORS * WIDTH)

typedef struct {
  float *sums;     // [rows][PANEL], to which the products are added
  const float *x;  // [rows][terms]
  const float *panel;
  int64_t sums_stride, x_stride, panel_stride, terms;
} panel_product;

INLINE vector term_of(const panel_product *p, int64_t k, int i) {
  return load(p->panel + k * p->panel_stride + i * WIDTH, FLOAT32);
}

INLINE void in_turn(const panel_product *p, int starts_empty, int rows) {
  vector sums[TILE_ROWS][PANEL_VECTORS] = {0};
  if (!starts_empty)
    UNROLLED for (int row = 0; row < rows; row++)
      UNROLLED for (int i = 0; i < PANEL_VECTORS; i++)
        sums[row][i] = load(p->sums + row * p->sums_stride + i * WIDTH, FLOAT32);
  for (int64_t k = 0; k < p->terms; k++) {
    vector x[TILE_ROWS];
    UNROLLED for (int row = 0; row < rows; row++) x[row] = splat(p->x[row * p->x_stride + k]);
    UNROLLED for (int i = 0; i < PANEL_VECTORS; i++) {
      vector term = term_of(p, k, i);
      UNROLLED for (int row = 0; row < rows; row++) sums[row][i] = multiply_add(term, x[row], sums[row][i]);
    }
  }
  UNROLLED for (int row = 0; row < rows; row++)
    UNROLLED for (int i = 0; i < PANEL_VECTORS; i++) store(p->sums + row * p->sums_stride + i * WIDTH, sums[row][i]);
}

INLINE vector by_halves(vector *parts, int count) {
  UNROLLED for (int half = count / 2; half; half /= 2)
    UNROLLED for (int i = 0; i < half; i++) parts[i] += parts[i + half];
  return parts[0];
}

// One row. Term k goes to partial sum k % `count`, and these are added up by halves. It overwrites the sums.
INLINE void in_chains(const panel_product *p, int count) {
  for (int first = 0; first < PANEL_VECTORS; first += 2) {
    vector chains[2][8] = {0};
    for (int64_t k = 0; k < p->terms; k += count)
      UNROLLED for (int chain = 0; chain < count; chain++)
        UNROLLED for (int i = 0; i < 2; i++)
          chains[i][chain] = multiply_add(term_of(p, k + chain, first + i), splat(p->x[k + chain]), chains[i][chain]);
    UNROLLED for (int i = 0; i < 2; i++) store(p->sums + (first + i) * WIDTH, by_halves(chains[i], count));
  }
}

// One row. Each group of `count` terms is added up first. The terms that are left over follow one by one.
INLINE void in_groups(const panel_product *p, int starts_empty, int count, int by_neighbours) {
  vector sums[PANEL_VECTORS] = {0};
  if (!starts_empty)
    UNROLLED for (int i = 0; i < PANEL_VECTORS; i++) sums[i] = load(p->sums + i * WIDTH, FLOAT32);
  int64_t whole = p->terms / count * count;
  for (int64_t k = 0; k < whole; k += count)
    UNROLLED for (int i = 0; i < PANEL_VECTORS; i++) {
      vector pairs[4];
      UNROLLED for (int pair = 0; pair < count / 2; pair++) {
        int64_t one = k + (by_neighbours ? 2 * pair : pair), other = one + (by_neighbours ? 1 : count / 2);
        pairs[pair] = multiply_add(term_of(p, one, i), splat(p->x[one]), term_of(p, other, i) * p->x[other]);
      }
      sums[i] += by_halves(pairs, count / 2);
    }
  for (int64_t done = 0; done < p->terms - whole; done++) {
    int64_t k = by_neighbours ? whole + done : p->terms - 1 - done;
    UNROLLED for (int i = 0; i < PANEL_VECTORS; i++) sums[i] = multiply_add(term_of(p, k, i), splat(p->x[k]), sums[i]);
  }
  UNROLLED for (int i = 0; i < PANEL_VECTORS; i++) store(p->sums + i * WIDTH, sums[i]);
}

static void multiply_panel(panel_product p, int64_t rows, int64_t order, int starts_empty) {
  for (int64_t done; rows; rows -= done, p.sums += done * p.sums_stride, p.x += done * p.x_stride) {
    done = 1;
    switch (order) {
      case CHAINS_OF_4:
      case CHAINS_OF_4_OR_8: in_chains(&p, 4); break;
      case CHAINS_OF_8: in_chains(&p, 8); break;
      case HALVES_OF_4: in_groups(&p, starts_empty, 4, 0); break;
      case HALVES_OF_8: in_groups(&p, starts_empty, 8, 0); break;
      case NEIGHBOURS_OF_4: in_groups(&p, starts_empty, 4, 1); break;
      default:
        done = MIN(TILE_ROWS, rows);
        UNROLLED for (int constant = 1; constant <= TILE_ROWS; constant++)
          if (done == constant) in_turn(&p, starts_empty, constant);
    }
  }
}
