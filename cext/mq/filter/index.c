#include "mq/filter/index.h"

#include <stdlib.h>

#include "base/status.h"

enum {
    MOST_PREFIX = 63, /* bytes of a prefix that a key has; rbmq/_filter cuts longer ones */
    ENTRY_COST = 4,   /* nanoseconds, as estimated */
};

/* All that one node asks of one header. The name's `branches` has it, by its node. */
struct rb_branch {
    struct rb_node node;
    struct rb_index_node *home;
    struct rb_name *name;
    struct rb_map children;
    uint64_t prefix_sizes; /* a bit for each that some child has, or has had */
    struct rb_list lanes;
};

static uint64_t hash_of(const struct rb_value *key, bool is_prefix)
{
    return rb_value_hash(key) + is_prefix;
}

static struct rb_index_node *find_child(const struct rb_branch *branch, const struct rb_value *key,
                                        bool is_prefix)
{
    struct rb_index_node *child = rb_map_get(&branch->children, hash_of(key, is_prefix));
    while (child && (child->is_prefix != is_prefix || !rb_value_equals(&child->key, key)))
        child = child->twin;
    return child;
}

/* ---- Adding ---- */

static struct rb_branch *branch_for(struct rb_index_node *node, struct rb_name *name)
{
    struct rb_branch *branch = rb_map_get(&name->branches, (uintptr_t)node);
    if (!branch) {
        branch = rb_alloc(sizeof *branch);
        branch->home = node;
        branch->name = name;
        rb_map_put(&name->branches, (uintptr_t)node, branch);
        rb_list_append(&node->branches, &branch->node);
    }
    return branch;
}

static struct rb_index_node *child_for(struct rb_branch *branch, const struct rb_key *key)
{
    struct rb_index_node *child = find_child(branch, &key->value, key->is_prefix);
    if (child)
        return child;
    size_t size = rb_value_has_data(&key->value) ? key->value.size : 0;
    uint64_t hash = hash_of(&key->value, key->is_prefix);
    child = rb_alloc(sizeof *child + size);
    child->parent = branch;
    child->key = key->value;
    if (rb_value_has_data(&key->value))
        child->key.data = memcpy(child + 1, key->value.data, size);
    if ((child->is_prefix = key->is_prefix))
        branch->prefix_sizes |= UINT64_C(1) << (size & MOST_PREFIX);
    child->twin = rb_map_get(&branch->children, hash);
    rb_map_put(&branch->children, hash, child);
    return child;
}

/* A lane has ranges that are narrower than its reach, and mostly over a quarter of it. Those with
 * no upper end have an endless reach, and so have those with no lower end, once they are negated.
 */
static struct rb_lane *lane_for(struct rb_branch *branch, struct rb_entry *entry)
{
    double sign = entry->low == -INFINITY ? -1 : 1, reach = entry->high - entry->low;
    if (sign < 0)
        entry->low = -entry->high, entry->high = INFINITY;
    int exponent;
    frexp(reach, &exponent);
    reach = isfinite(reach) ? ldexp(1, exponent + (exponent & 1)) : INFINITY;
    RB_EACH (node, &branch->lanes) {
        struct rb_lane *lane = RB_CONTAINER(node, struct rb_lane, node);
        if (lane->sign == sign && lane->reach == reach)
            return lane;
    }
    struct rb_lane *lane = rb_alloc(sizeof *lane);
    *lane = (struct rb_lane){.branch = branch, .sign = sign, .reach = reach};
    rb_list_append(&branch->lanes, &lane->node);
    return lane;
}

static void place(struct rb_index *index, struct rb_names *names, const struct rb_clause *clause,
                  struct rb_entry entry)
{
    struct rb_index_node *node = &index->root;
    for (const struct rb_key *key = clause->keys; key < clause->keys + clause->key_count; key++)
        node = child_for(branch_for(node, rb_names_find(names, key->name)), key);
    struct rb_lane *lane = &node->unbounded;
    const struct rb_bounds *first = &clause->ranges[0], *second = &clause->ranges[1];
    if (clause->range_count) {
        entry.low = first->low, entry.high = first->high;
        lane = lane_for(branch_for(node, rb_names_find(names, first->name)), &entry);
    }
    if (clause->range_count > 1) {
        entry.second = rb_names_find(names, second->name);
        entry.second_low = second->low, entry.second_high = second->high;
    }
    entry.suffices = clause->suffices;
    lane->home = node;
    rb_lane_add(lane, &entry);
    entry.rule->placings[entry.rule->placing_count++] = (struct rb_placing){lane, entry.low};
}

struct rb_rule *rb_index_add(struct rb_index *index, struct rb_names *names,
                             const struct rb_filter *filter, uint64_t id)
{
    struct rb_rule *rule = rb_rule_create(names, filter, id);
    struct rb_entry entry = {.rule = rule, .id = id, .is_sole = filter->clause_count == 1};
    for (size_t i = 0; i < filter->clause_count; i++)
        place(index, names, &filter->clauses[i], entry);
    index->count++;
    return rule;
}

/* ---- Removing ---- */

static void prune_branch(struct rb_branch *branch)
{
    if (branch->children.count || branch->lanes.first)
        return;
    rb_map_remove(&branch->name->branches, (uintptr_t)branch->home);
    rb_map_free(&branch->children);
    rb_list_remove(&branch->node);
    free(branch);
}

static void prune_node(struct rb_index_node *node)
{
    while (node->parent && !node->branches.first && !node->unbounded.count) {
        struct rb_branch *branch = node->parent;
        uint64_t hash = hash_of(&node->key, node->is_prefix);
        struct rb_index_node *first = rb_map_get(&branch->children, hash), **link = &first;
        while (*link != node)
            link = &(*link)->twin;
        *link = node->twin;
        if (first)
            rb_map_put(&branch->children, hash, first);
        else
            rb_map_remove(&branch->children, hash);
        free(node);
        node = branch->home;
        prune_branch(branch);
    }
}

void rb_index_remove(struct rb_index *index, struct rb_rule *rule)
{
    for (uint32_t i = 0; i < rule->placing_count; i++) {
        struct rb_lane *lane = rule->placings[i].lane;
        struct rb_index_node *home = lane->home;
        struct rb_branch *branch = lane->branch;
        rb_lane_remove(lane, rule->placings[i].low, rule);
        if (branch && !lane->count) {
            rb_list_remove(&lane->node);
            free(lane);
            prune_branch(branch);
        }
        prune_node(home);
    }
    index->count--;
}

/* ---- Matching ---- */

static inline void consider(struct rb_search *search, const struct rb_entry *entry)
{
    search->effort -= ENTRY_COST;
    if (entry->second && !(entry->second->number >= entry->second_low &&
                           entry->second->number <= entry->second_high))
        return;
    if (search->cares && !search->cares(entry->rule, search->context))
        return;
    if (!entry->is_sole) {
        if (entry->rule->event == search->names->event)
            return;
        entry->rule->event = search->names->event;
    }
    int32_t next = entry->suffices      ? RB_HOLDS
                   : search->effort > 0 ? rb_rule_try(entry->rule, &search->effort)
                                        : 0;
    if (next == RB_HOLDS)
        *RB_PUSH(search->ids, uint64_t) = entry->id;
    else if (next >= 0 && search->untried)
        *RB_PUSH(search->untried, struct rb_rule *) = entry->rule;
}

static void search_lane(struct rb_search *search, const struct rb_lane *lane, double number)
{
    struct rb_spot spot = {0};
    if (lane->reach < INFINITY && lane->branch)
        spot = rb_lane_find(lane, number - lane->reach, NULL);
    for (; spot.block < lane->count; spot.block++, spot.entry = 0) {
        const struct rb_block *block = lane->blocks[spot.block];
        const struct rb_entry *entry = block->entries + spot.entry;
        for (; entry < block->entries + block->count; entry++) {
            if (entry->low > number)
                return;
            if (entry->high >= number)
                consider(search, entry);
        }
    }
}

static void search_node(struct rb_search *search, const struct rb_index_node *node);

static void search_branch(struct rb_search *search, const struct rb_branch *branch)
{
    struct rb_value value = branch->name->value;
    if (value.sort == RB_MISSING)
        return;
    const struct rb_value *spelt = &branch->name->spelt;
    if (value.sort == RB_NUMBER || spelt->sort == RB_NUMBER) {
        RB_EACH (node, &branch->lanes) {
            const struct rb_lane *lane = RB_CONTAINER(node, struct rb_lane, node);
            search_lane(search, lane, lane->sign * branch->name->number);
        }
    }
    if (branch->children.count)
        search_node(search, find_child(branch, &value, false));
    if (branch->children.count && spelt->sort)
        search_node(search, find_child(branch, spelt, false));
    uint32_t whole = value.size;
    for (uint64_t sizes = value.sort == RB_TEXT ? branch->prefix_sizes : 0;
         sizes && (value.size = (uint32_t)__builtin_ctzll(sizes)) <= whole; sizes &= sizes - 1)
        search_node(search, find_child(branch, &value, true));
}

/* The depth is bounded by RB_MOST_KEYS. */
static void search_node(struct rb_search *search, const struct rb_index_node *node)
{
    if (!node)
        return;
    if (node->unbounded.count)
        search_lane(search, &node->unbounded, 0);
    size_t present = RB_COUNT(&search->names->present, struct rb_name *);
    if (node->branches.count <= 4 * present) {
        RB_EACH (branch, &node->branches)
            search_branch(search, RB_CONTAINER(branch, struct rb_branch, node));
        return;
    }
    for (size_t i = 0; i < present; i++) {
        const struct rb_name *name = RB_ITEMS(&search->names->present, struct rb_name *)[i];
        const struct rb_branch *branch = rb_map_get(&name->branches, (uintptr_t)node);
        if (branch)
            search_branch(search, branch);
    }
}

void rb_index_match(const struct rb_index *index, struct rb_search *search)
{
    search_node(search, &index->root);
}
