#include "amaxis/recipe/internal/settings_json.h"

#include <algorithm>
#include <vector>

#include "amaxis/core/internal/fail.h"
#include "amaxis/recipe/internal/spelling.h"

namespace amaxis {
namespace {

using Kind = RecipeField::Kind;
using Names = std::vector<std::string_view>;

// The keys of a group, or of the recipe itself if `group` is empty.
Names keys_of(std::string_view group) {
  Names keys;
  for (const RecipeField& field : recipe_fields()) {
    if (field.group == group) {
      keys.push_back(field.name);
    } else if (group.empty() && (keys.empty() || keys.back() != field.group)) {
      keys.push_back(field.group);
    }
  }
  return keys;
}

std::string listed(const Names& names) {
  std::string list;
  for (const std::string_view name : names)
    list.append(list.empty() ? "" : ", ").append(name);
  return list;
}

std::string hint(std::string_view word, const Names& candidates) {
  const std::string_view nearest = near_miss(word, candidates);
  return nearest.empty() ? "" : fmt::format("; did you mean \"{}\"?", nearest);
}

std::int64_t read_keyword(const RecipeField& field, const Json& value, std::string_view path) {
  const std::string word = lower_case(value.text);
  Names names;
  for (const Keyword& keyword : field.keywords) {
    if (keyword.name == word) return keyword.value;
    names.push_back(keyword.name);
  }
  fail("{}: expected {}, got {}{}", path, field.expected(), describe(value), hint(word, names));
}

std::int64_t read_value(const RecipeField& field, const Json& value, std::string_view path) {
  if (field.kind == Kind::keyword && value.kind == Json::Kind::string) {
    return read_keyword(field, value, path);
  }
  if (field.kind == Kind::boolean && value.kind == Json::Kind::boolean) return value.text == "true";
  if (field.kind == Kind::integer && value.integer && field.allows(*value.integer)) {
    return *value.integer;
  }
  fail("{}: expected {}, got {}", path, field.expected(), describe(value));
}

void refuse_other_keys(const Json& object, std::string_view path, const Names& allowed) {
  for (const Json& member : object.items) {
    if (std::ranges::count(allowed, member.key) > 0) continue;
    fail("{}: unknown key, expected one of {}{}", member_path(path, member.key), listed(allowed),
         hint(member.key, allowed));
  }
}

std::string print_member(const Setting& setting) {
  const auto& [field, value] = setting;
  if (field->kind == Kind::integer) return fmt::format("\"{}\": {}", field->name, value);
  if (field->kind == Kind::boolean) return fmt::format("\"{}\": {}", field->name, value != 0);
  return fmt::format("\"{}\": \"{}\"", field->name, field->keyword_of(value));
}

}  // namespace

Settings read_settings(const Json& object, std::string_view path) {
  Settings settings;
  for (const RecipeField& field : recipe_fields()) {
    const bool grouped = !field.group.empty();
    const Json* parent = grouped ? object.find(field.group) : &object;
    if (parent == nullptr) continue;
    const std::string parent_path = grouped ? member_path(path, field.group) : std::string(path);
    if (parent->kind != Json::Kind::object) {
      fail("{}: expected an object with any of {}, got {}", parent_path,
           listed(keys_of(field.group)), describe(*parent));
    }
    if (const Json* value = parent->find(field.name)) {
      settings.push_back({&field, read_value(field, *value, member_path(parent_path, field.name))});
    }
  }
  return settings;
}

void refuse_unknown_keys(const Json& object, std::string_view path,
                         std::span<const std::string_view> other_keys) {
  Names allowed = keys_of("");
  allowed.insert(allowed.end(), other_keys.begin(), other_keys.end());
  refuse_other_keys(object, path, allowed);
  for (const Json& member : object.items) {
    if (member.kind != Json::Kind::object) continue;
    const Names group_keys = keys_of(member.key);
    if (!group_keys.empty()) refuse_other_keys(member, member_path(path, member.key), group_keys);
  }
}

std::string print_settings(const Settings& settings, std::string_view separator) {
  std::string json;
  for (auto next = settings.begin(); next != settings.end();) {
    const std::string_view group = next->field->group;
    std::string member = print_member(*next++);
    if (!group.empty()) {
      while (next != settings.end() && next->field->group == group) {
        member += ", " + print_member(*next++);
      }
      member = fmt::format("\"{}\": {{{}}}", group, member);
    }
    json.append(json.empty() ? "" : separator).append(member);
  }
  return json;
}

}  // namespace amaxis
