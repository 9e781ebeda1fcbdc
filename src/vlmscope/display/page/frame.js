// This runs in a notebook or a report, when the explorer's frame has loaded. The frame is `this`.
const { port1, port2 } = new MessageChannel();
port1.onmessage = ({ data }) => {
  if (data.height) this.style.height = `${Math.ceil(data.height) + 2}px`;
  if (data.view) sessionStorage.setItem(this.dataset.key, data.view);
};
this.contentWindow.postMessage(sessionStorage.getItem(this.dataset.key), "*", [port2]);
