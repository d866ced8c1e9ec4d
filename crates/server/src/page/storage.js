// Keeps the page's state in the browser. Text goes to localStorage, whose writes are done before a
// reload can lose them. Pictures are too large for that, so they go to IndexedDB, by number.

export const STATE_KEY = "quantmill-chat-v1";

// A message has `role` and `content`, and is `leftOut` once the model no longer gets it. A user's has
// `pictures`. An answer has `reasoning`, `figures`, `ending`, and `isOpen` while it is being written.
export function load() {
  const state = {
    messages: [], previous: [], message: "", pictures: [],
    model: "", system: "", temperature: "0.8", reasoning: "",
  };
  try {
    return { ...state, ...JSON.parse(localStorage.getItem(STATE_KEY)) };
  } catch {
    return state;
  }
}

// Returns whether the browser took it.
export function save(state) {
  try {
    localStorage.setItem(STATE_KEY, JSON.stringify(state));
    return true;
  } catch {
    return false;
  }
}

// The API key lasts only as long as the tab. With storage blocked, it lasts until a reload.
export function keepKey(input) {
  try {
    input.value = sessionStorage.getItem("quantmill-key") ?? "";
    input.addEventListener("input", () => sessionStorage.setItem("quantmill-key", input.value));
  } catch {}
}

const result = (request) => new Promise((resolve, reject) => {
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

let database;
async function pictures() {
  database ??= result(Object.assign(indexedDB.open(STATE_KEY), {
    onupgradeneeded: ({ target }) => target.result.createObjectStore("pictures", { autoIncrement: true }),
  }));
  return (await database).transaction("pictures", "readwrite").objectStore("pictures");
}

export async function addPicture(file) {
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
  return result((await pictures()).add(url));
}

// Its data URL.
export const picture = async (id) => result((await pictures()).get(id));

export async function dropUnusedPictures(state) {
  const ids = await result((await pictures()).getAllKeys());
  const used = [state, ...state.messages, ...state.previous].flatMap((it) => it.pictures ?? []);
  for (const id of ids.filter((id) => !used.includes(id))) (await pictures()).delete(id);
}
