/* Builds the bindings once, by looking up each field's name in protobuf-c's descriptors. */
#include "proto/codec/binding.h"

#include "proto/codec/wire.h"
#include "trace.pb-c.h"

#include <assert.h>
#include <pthread.h>

static pthread_once_t once = PTHREAD_ONCE_INIT;
static struct bindings bindings;

static const ProtobufCFieldDescriptor *find(const ProtobufCMessageDescriptor *message,
                                            const char *name)
{
    const ProtobufCFieldDescriptor *found =
        protobuf_c_message_descriptor_get_field_by_name(message, name);

    assert(found && found->id <= MAX_FIELD_NUMBER);
    return found;
}

static void bind_all(void)
{
    static const ProtobufCType types[] = {
        [FIELD_U32] = PROTOBUF_C_TYPE_UINT32,      [FIELD_U64] = PROTOBUF_C_TYPE_UINT64,
        [FIELD_BOOL] = PROTOBUF_C_TYPE_BOOL,       [FIELD_ENUM] = PROTOBUF_C_TYPE_ENUM,
        [FIELD_TIME] = PROTOBUF_C_TYPE_SINT64,     [FIELD_TEXT] = PROTOBUF_C_TYPE_UINT32,
        [FIELD_HOLDERS] = PROTOBUF_C_TYPE_MESSAGE, [FIELD_RANKS] = PROTOBUF_C_TYPE_UINT32,
        [FIELD_PEER] = PROTOBUF_C_TYPE_UINT32,
    };

    for (uint32_t i = 1; i < KIND_COUNT; i++) {
        const struct kind *kind = &activity_kinds[i];
        const ProtobufCFieldDescriptor *member =
            find(&rankscope__v1__activity__descriptor, kind->member);
        struct binding *binding = &bindings.of_kind[i];

        binding->number = (uint8_t)member->id;
        binding->blank = (activity_t){.kind = i, .unix_time = true};
        bindings.by_number[member->id] = binding;
        if (WIRE_TAG(member->id, WIRE_BYTES) < 0x80)
            bindings.kind_by_tag[WIRE_TAG(member->id, WIRE_BYTES)] = (uint8_t)i;
        for (size_t tag = 0; tag < COUNT_OF(binding->by_tag); tag++)
            binding->by_tag[tag].type = NO_SHORTCUT;
        for (size_t f = 0; f < kind->field_count; f++) {
            const struct field *field = &kind->fields[f];
            const ProtobufCFieldDescriptor *target = find(member->descriptor, field->member);
            unsigned tag = WIRE_TAG(target->id, field_is_list(field) ? WIRE_BYTES : WIRE_VARINT);
            uint8_t type = field->type == FIELD_ENUM ? FIELD_U32 : field->type;

            assert(target->type == types[field->type]);
            binding->numbers[f] = (uint8_t)target->id;
            binding->by_number[target->id] = field;
            if (tag < 0x80)
                binding->by_tag[tag] = (struct shortcut){(uint16_t)field->offset, type};
            if (field->type == FIELD_TEXT)
                field_set_text(&binding->blank, field, "");
        }
    }
}

const struct bindings *bindings_get(void)
{
    pthread_once(&once, bind_all);
    return &bindings;
}
